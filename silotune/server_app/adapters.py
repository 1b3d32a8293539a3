"""Opening an adapter folder, which is checked before anything in it is believed."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from silotune.errors import InputError
from silotune.io.checksums import Checksums
from silotune.server_app.folder import RunFolder
from silotune.training.adapter import INFO, find_adapter

CARD = "README.md"


def open_adapter(path: Path, *, with_card: bool = False) -> Path:
    """The sound adapter folder, given itself or its run folder. No answer depends on the card, which people edit."""
    folder = find_adapter(path)
    if files := [file for file in damaged_files(folder) if with_card or file.name != CARD]:
        checksums, run = Checksums(folder), RunFolder(folder.absolute().parent)
        rebuilds = folder.name == run.adapter.name and run.manifest.is_file() and not run.is_split()
        fix = "Repeat the run's command with --resume, to write it again." if rebuilds else "Copy the adapter again."
        meant = f" If you meant the change, delete {checksums.path}." if checksums.path.exists() else ""
        raise InputError(f"{checksums.fault(files[0])}. {fix}{meant}")
    return folder


def is_whole(folder: Path) -> bool:
    return (folder / INFO).is_file() and any(folder.glob("*.safetensors")) and not damaged_files(folder)


def damaged_files(folder: Path) -> list[Path]:
    """Where there are no checksums, only those that are cut short or do not parse."""
    checksums = Checksums(folder)
    if checksums.path.exists():
        return checksums.damaged()
    return [file for file in sorted(folder.iterdir()) if file.is_file() and not _parses(file)]


def _parses(file: Path) -> bool:
    try:
        if file.suffix == ".json" and not file.name.startswith("."):
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors" and not file.name.startswith("."):
            safe_open(file, "numpy")
    except (ValueError, SafetensorError):
        return False
    return True
