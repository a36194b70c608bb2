"""Did a model sample the text that it is said to have? The answer describes the data, and never accuses."""
