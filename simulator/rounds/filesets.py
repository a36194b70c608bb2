"""A set of files that is named by its hashes: a head, a master or an adapter."""

from pathlib import Path

from simulator.wire import hashed, named, write


class FileSet:
    def __init__(self, contents: dict[str, bytes]) -> None:
        self.contents = dict(sorted(contents.items()))
        self.hashes = {name: hashed(data) for name, data in self.contents.items()}
        self.id = named(self.hashes)

    def write(self, folder: Path) -> Path:
        for name, data in self.contents.items():
            write(folder / name, data)
        return folder
