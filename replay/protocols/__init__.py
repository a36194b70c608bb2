"""Published files turned into our own types. Every quirk of a publisher lives here."""
