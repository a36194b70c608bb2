"""Where the schemas and fixtures are: inside an installed wheel, or at the top of a checkout."""

from pathlib import Path


def resource(name: str) -> Path:
    package = Path(__file__).parent
    installed = package / "data" / name
    return installed if installed.is_dir() else package.parent / name
