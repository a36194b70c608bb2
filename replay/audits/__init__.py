"""Each audit yields checks; `Report.verdict` turns them into a verdict."""
