"""A round's published replies, and the lenient grader that gave each its letter."""
