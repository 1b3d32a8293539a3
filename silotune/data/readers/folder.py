"""A folder of text files, each of which is one row."""

import os
from pathlib import Path
from typing import Any

from silotune.data.cells import UnusableRowError, listed
from silotune.data.readers.brat import brat_spans
from silotune.data.readers.limits import Limits
from silotune.data.readers.parsed import Fault, Parsed
from silotune.errors import InputError
from silotune.io.decoding import decode, unix_lines

_ENDINGS = (".txt", ".text", ".md")


def read_texts(folder: Path, source: str, encoding: str | None, limits: Limits, annotated: bool | None) -> Parsed:
    """The columns are `text`, `file` (the path inside the folder) and `folder` (the first part of that path).

    In brat's format, which is looked for unless `annotated` says, they also hold `spans`.
    """
    names, others = _listing(folder)
    annotations = {name for name in others if name.endswith(".ann")}
    annotated = bool(annotations) if annotated is None else annotated
    others = [name for name in others if not (annotated and name in annotations)]
    if others and not names:
        raise InputError(f"{source} is a folder with no .txt files. Name a data file in it, from {listed(others)}.")
    limits.check(
        source,
        size=sum(_size(folder / name) for name in [*names, *(annotations if annotated else ())]),
        rows=len(names),
    )
    decode(b"  " * 2, source, encoding, keep_invalid=True)  # An unknown encoding is no fault of one file.
    parsed = Parsed(["text", "file", "folder"], place_name="file", place_titles=names, notes=["Each file is one row."])
    parsed.columns += ["spans"] if annotated else []

    def read(name: str) -> str:
        return decode((folder / name).read_bytes(), name, encoding, keep_invalid=True)

    for number, name in enumerate(names, 1):
        row: dict[str, Any] = {"file": name, "folder": name.partition("/")[0] if "/" in name else ""}
        try:
            text, beside = read(name), name.rpartition(".")[0] + ".ann"
            if annotated and beside not in annotations:
                raise UnusableRowError("it has no .ann file", "Add one, which is empty if the note has no entities.")
            row |= {"spans": brat_spans(text, read(beside))} if annotated else {}
        except OSError as error:
            parsed.malformed.append(Fault(number, f"it cannot be read ({error.strerror})", "Check its permissions."))
        except InputError:
            parsed.malformed.append(Fault(number, "it is not valid text", "Save it as UTF-8, or correct `encoding`."))
        except UnusableRowError as error:
            parsed.malformed.append(Fault(number, error.cause, error.fix))
        else:
            parsed.add(number, {"text": unix_lines(text)} | row)
    if others:
        parsed.notes.append(f"Not read, as they are no text files: {listed(others)}.")
    return parsed


def without_ending(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_ENDINGS) else name


def has_texts(folder: Path) -> bool:
    return bool(_listing(folder)[0])


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    """The text files, and all else that is not hidden. A link to a folder is not followed, since it may be a loop."""

    def fail(error: OSError) -> None:
        raise error

    texts: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__MACOSX"]
        inside = Path(parent).relative_to(folder)
        others += [(inside / name).as_posix() for name in folders if Path(parent, name).is_symlink()]
        for name in files:
            if not name.startswith("."):
                (texts if name.lower().endswith(_ENDINGS) else others).append((inside / name).as_posix())
    # Downloaded data sets come with a README, which must not pass for their one record.
    if others and all(name.lower().startswith(("readme", "license")) for name in texts):
        return [], sorted(others)
    return sorted(texts), sorted(others)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
