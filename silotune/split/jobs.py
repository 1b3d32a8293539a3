"""Reading a split job, and its files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silotune.data.partition import hold_out, take_units
from silotune.data.readers.table import locate, read_table
from silotune.data.record import Example, Record
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.io.files import full_path, load_toml
from silotune.schema.split import SplitJob
from silotune.training.architecture import Architecture


def load_split_job(path: str | Path, data_root: str | Path | None = None, overrides: Iterable[str] = ()) -> SplitJob:
    """Data paths start at `data_root` or the job's folder, and those of credentials at the job's folder."""
    path = full_path(path)
    root = full_path(data_root).resolve() if data_root else path.parent.resolve()
    if data_root and not root.is_dir():
        raise InputError(f"The data root {root} is not a folder. Check the path.")
    document = as_document(load_toml(path, SplitJob, overrides))
    for name, keys, start in (
        ("data", {"train", "test", "public", "supports"}, root),
        ("server", {"ca", "token_file"}, path.parent),
    ):
        document[name] |= {key: locate(document[name][key], start) for key in document[name].keys() & keys}
    if join := document["data"].get("join"):
        join["file"] = locate(join["file"], root)
    places = (Path(locate(document["model"], start)) for start in (root, path.parent))
    document["model"] = next((str(place.resolve()) for place in places if place.is_dir()), document["model"])
    job = SplitJob.model_validate(document)
    private = [Path(file) for file in (job.data.train, job.data.test, job.data.join and job.data.join.file) if file]
    for key, fate in (("public", "is sent to the server unprotected"), ("supports", "can be read by the server")):
        if (text := getattr(job.data, key)) and any(_same(Path(text), file) for file in private):
            raise InputError(f"{path}: `data.{key}` {fate}. Name a file with nobody's records.")
    return job


def _same(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


def as_document(job: SplitJob) -> dict[str, Any]:
    """With every default spelt out, so that it outlives a change of defaults."""
    return job.model_dump(exclude_none=True) | job.model_dump(include={"data"}, exclude_none=True, exclude_unset=True)


@dataclass(frozen=True)
class Examples:
    train: list[Example]
    test: list[Example]
    digests: dict[str, str]


def read_examples(job: SplitJob) -> Examples:
    """The client holds the data, so an unusable row is an error, with its text."""
    data, digests = job.data, {}

    def read(source: str) -> list[Record]:
        table = read_table(source, data.columns)
        digests[source] = table.digest()
        return to_records(table, data.columns, job.task, job.labels, strict=True).records

    def encode(records: list[Record], most: int | None) -> list[Example]:
        encoder = Architecture.of(job.recipe).encoder(job.recipe.training)
        return [each for each in encoder.encode(take_units(records, most, job.seed) if most else records) if each]

    train = read(data.train)
    if data.holdout:
        train, test = hold_out(train, data.holdout, job.seed)
    else:
        test = read(data.test) if data.test else []
    examples = Examples(encode(train, data.max_train_units), encode(test, data.max_test_units), digests)
    if not examples.train:
        raise InputError(f"{data.train} has no rows to train on. Check the file, the filters and `data.holdout`.")
    return examples
