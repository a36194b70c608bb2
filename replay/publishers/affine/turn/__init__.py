"""One turn's files, the checks that need only them, and the step that they describe."""
