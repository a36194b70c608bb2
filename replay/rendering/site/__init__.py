"""What readers see of a watch: its static site, its feed, and each visit in the terminal."""
