"""The sampling contract of native turns: its terms, its hashes and its uniforms."""
