"""Sources whose cells are typed by Arrow: Parquet files and Hugging Face data sets."""

import json
import re
from pathlib import Path
from typing import Any

from silotune.data.cells import listed
from silotune.data.readers.limits import Limits
from silotune.data.readers.parsed import Fault, Parsed
from silotune.errors import InputError
from silotune.io.extras import require_extra

# A split may hold a slice, and so a colon: train[:100].
_HUB_SOURCE = re.compile(r"hf:(?P<name>[^:\[]+)(?::(?P<config>[^:\[]+))?:(?P<split>(?:[^:\[]|\[[^\]]*\])+)")
# Given one of these names, `datasets` loads whatever the working folder holds; "pandas" unpickles it.
_LOADERS = ("arrow", "csv", "json", "pandas", "parquet", "text")


def parse_parquet(raw: bytes, source: str, limits: Limits) -> Parsed:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw))
        size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
        limits.check(source, size=size, rows=file.metadata.num_rows)
        table = file.read(use_threads=False)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{source} is not a readable Parquet file ({_brief(error)}). Export it again.") from None
    return _from_arrow(table, source, limits)


def is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def read_saved(folder: Path, source: str, limits: Limits) -> Parsed:
    """A folder from `save_to_disk`. Its shards are plain Arrow streams, so this needs no `datasets`."""
    import pyarrow

    if not (folder / "state.json").is_file():
        splits = sorted(str(state.parent) for state in folder.glob("*/state.json"))
        fix = f"Name one of its splits: {', '.join(splits)}." if splits else "Name a data file in it."
        raise InputError(f"{source} is a folder, and not one saved data set. {fix}")
    try:
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        limits.check(source, size=sum((folder / shard["filename"]).stat().st_size for shard in shards))
        tables = [pyarrow.ipc.open_stream((folder / shard["filename"]).read_bytes()).read_all() for shard in shards]
        return _from_arrow(pyarrow.concat_tables(tables), source, limits) if tables else Parsed()
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{source} is not a readable data set ({_brief(error)}). Save it again.") from None


def read_hub(source: str, limits: Limits) -> Parsed:
    parts = _HUB_SOURCE.fullmatch(source)
    if not parts or parts["name"] in _LOADERS:
        raise InputError(
            f"{source}: write a data set as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT, such as hf:org/x:train."
        )
    if (Path(parts["name"]) / "dataset_dict.json").is_file():
        saved = Path(parts["name"]) / parts["split"]
        return read_saved(saved if saved.is_dir() else saved.parent, source, limits)
    require_extra("datasets", "datasets", source)
    import datasets

    # The package reports each load to a counter on the internet, even that of a local folder.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        table = datasets.load_dataset(parts["name"], parts["config"], split=parts["split"]).with_format("arrow")[:]
    except MemoryError:
        raise
    except Exception as error:  # The package raises its own errors, the hub's and the HTTP client's.
        raise InputError(
            f"{source} could not be loaded ({_brief(error)}). Check its name, configuration and split, and the network."
        ) from None
    return _from_arrow(table, source, limits)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _from_arrow(table: Any, source: str, limits: Limits) -> Parsed:
    limits.check(source, size=table.nbytes, rows=table.num_rows)
    names = table.column_names
    if len(set(names)) < len(names):
        raise InputError(f"{source} has columns of the same name among {listed(names)}. Rename one.")
    parsed = Parsed(names, place_name="row")
    try:
        parsed.rows = table.to_pylist()
        parsed.places = list(range(1, len(parsed.rows) + 1))
    except (ValueError, OverflowError):
        # Some cell has no Python value, such as text that is not UTF-8, or a date past the year 9999.
        for index in range(table.num_rows):
            try:
                parsed.add(index + 1, table.slice(index, 1).to_pylist()[0])
            except (ValueError, OverflowError) as error:
                parsed.malformed.append(Fault(index + 1, f"a cell is unreadable ({_brief(error)})", "Correct it."))
    return parsed
