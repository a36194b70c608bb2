"""The gate, which judges each candidate GREEN or RED. Its rules changed three times, giving eras A to D."""
