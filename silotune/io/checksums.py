"""Checksums of stored files. A folder's are in SHA256SUMS, which `sha256sum -c` reads too; an older folder has none.

They find damage, not forgery: whoever can change a file can change its checksum.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from silotune.errors import InputError
from silotune.io.atomic import replacing_folder, write_atomically

CHECKSUMS = "SHA256SUMS"
_LINE = re.compile(rb"([0-9a-f]{64})  (?!/|.*\.\./)([^\0-\x1f]+)\n")


class Checksums:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / CHECKSUMS

    def damaged(self, wanted: Callable[[Path], bool] = lambda file: True) -> list[Path]:
        """The listed files that are missing or have changed, or else the list itself if it cannot be read."""
        listed = self._read()
        if listed is None:
            return [self.path]
        return [file for file in filter(wanted, listed) if not file.is_file() or _digest(file) != listed[file]]

    def fault(self, file: Path) -> str:
        """What is known of a damaged file. The fault may as well be in its line of the list."""
        if file == self.path or not self.path.exists():
            return f"{file} is damaged"
        return f"{file} does not match its checksum in {self.path}" if file.exists() else f"{file} is missing"

    def fits(self, file: Path, content: bytes) -> bool:
        """Whether this is what was recorded for the file."""
        return self._listed().get(file) == hashlib.sha256(content).hexdigest()

    def record(self, files: Iterable[Path]) -> None:
        self._write(self._listed() | {file: _digest(file) for file in files})

    def write(self, file: Path, content: bytes) -> None:
        """For a file that is new, or can be made again. Its checksum goes first, so it never exists unchecked."""
        self._write(self._listed() | {file: hashlib.sha256(content).hexdigest()})
        write_atomically(file, content)

    @contextmanager
    def changing(self, *files: Path) -> Iterator[None]:
        """The files are off the list meanwhile, so that a crash between the two writes does not look like damage."""
        self.forget(*files)
        yield
        self.record(files)

    def forget(self, *files: Path) -> None:
        self._write({file: digest for file, digest in self._listed().items() if file not in files})

    def _listed(self) -> dict[Path, str]:
        if (listed := self._read()) is None:
            raise InputError(f"{self.path} is damaged. Restore it, or delete it to use the files unchecked.")
        return listed

    def _read(self) -> dict[Path, str] | None:
        if not self.path.exists():
            return {}
        lines = self.path.read_bytes().splitlines(keepends=True)
        entries = [entry for line in lines if (entry := _LINE.fullmatch(line))]
        if not entries or len(entries) < len(lines):
            return None
        return {self.folder / entry[2].decode(errors="replace"): entry[1].decode() for entry in entries}

    def _write(self, listed: dict[Path, str]) -> None:
        if not listed:
            self.path.unlink(missing_ok=True)
        elif listed != self._read():
            lines = (f"{digest}  {file.relative_to(self.folder)}\n" for file, digest in sorted(listed.items()))
            write_atomically(self.path, "".join(lines).encode())


@contextmanager
def checksummed_folder(path: Path) -> Iterator[Path]:
    """As `replacing_folder`, with the checksums of all that the block wrote."""
    with replacing_folder(path) as partial:
        yield partial
        checksums = Checksums(partial)
        checksums.path.unlink(missing_ok=True)
        checksums.record([file for file in partial.rglob("*") if file.is_file()])


def checksum_of_tensors(header: str, arrays: Mapping[str, Any]) -> str:
    """For a safetensors file to hold in its own metadata. `arrays` are NumPy's."""
    digest = hashlib.sha256(header.encode())
    for name, value in sorted(arrays.items()):
        digest.update(f"\n{name} {value.dtype.str} {value.shape}\n".encode())
        digest.update(value.tobytes())
    return digest.hexdigest()


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
