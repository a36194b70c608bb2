"""Entry point for a checkout: `python cli.py turn 214`."""

from replay.commands.main import replay

if __name__ == "__main__":
    replay()
