"""A site's data, as examples. No cell's value can raise an error here: an unusable row is left out and logged."""

import hashlib
import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from silotune.client_app.engine import in_simulation_engine
from silotune.data.canaries import in_tokens, make_canaries, planted_records
from silotune.data.readers.limits import UNLIMITED
from silotune.data.readers.table import locate, located, read_table
from silotune.data.record import Example, Record
from silotune.data.records import MissingColumnError, to_records
from silotune.errors import InputError, RefusalError
from silotune.eval.evaluator import AnswerCache
from silotune.io.files import load_json
from silotune.schema.columns import Columns
from silotune.schema.settings import Compute
from silotune.schema.site import Dataset, RowSelection
from silotune.schema.spec import Recipe
from silotune.training.architecture import Architecture
from silotune.training.cache import FrozenCache, new_cache, shared_cache

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_kept: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept", default=None)


class UnreadableError(InputError):
    """Stands in for a reader's error, which may quote a record, and is its cause."""


@contextmanager
def keeping_data() -> Iterator[None]:
    """Keep what is read between messages, until another run comes.

    It is off unless a runtime asks, because a worker of Flower's engine serves different sites in turn.
    """
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def keep_for(run: Hashable) -> None:
    """Drop whatever was kept for any other run."""
    kept = _kept.get()
    if kept is not None and kept.get("run") != run:
        kept.clear()
        kept["run"] = run


class LocalDataset:
    def __init__(self, dataset: Dataset, folder: Path, spec: Recipe, architecture: Architecture) -> None:
        self._dataset, self._folder, self._spec, self._architecture = dataset, folder, spec, architecture

    def examples(self, part: Literal["train", "test"]) -> list[Example]:
        return _keep(("examples", self._folder, self._dataset.model_dump_json(), part), lambda: self._encode(part))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples("train"):
            record = example.record
            digest.update(
                ascii((record.unit, example.ids, *record.answer, *(each.ids for each in example.more))).encode()
            )
        return digest.hexdigest()

    def cache(self, compute: Compute) -> FrozenCache:
        if in_simulation_engine():
            return _engine_cache(self._architecture, compute)
        return shared_cache(self._architecture, compute) or _keep("frozen", lambda: new_cache(compute))

    def most_rows(self) -> int:
        """From public values alone. The margin is for held-out rows, and for a declared size below the true one."""
        return math.ceil(1.5 * self._dataset.size * (self._spec.privacy.max_rows_per_unit if self._dataset.unit else 1))

    def answers(self) -> AnswerCache:
        return _keep(("answers", self._folder), AnswerCache)

    def rows(self, part: Literal["train", "test"]) -> tuple[list[Record], tuple[str, ...]]:
        """The records, and the unit of each unusable row."""
        dataset = self._dataset
        source, columns = locate(getattr(dataset, part), self._folder), located(dataset, self._folder)
        by_row, unusable = _keep(("records", source, columns.model_dump_json()), lambda: self._read(source, columns))
        if not dataset.rows:
            return list(by_row.values()), unusable
        chosen = getattr(load_json(self._folder / dataset.rows, RowSelection), part)
        return [by_row[row] for row in chosen if row in by_row], ()

    def _encode(self, part: Literal["train", "test"]) -> list[Example]:
        dataset, records = self._dataset, self.rows(part)[0]
        source = locate(getattr(dataset, part), self._folder)
        encoder = _keep("encoder", lambda: self._architecture.encoder(self._spec.training))
        if dataset.canaries and part == "train" and self._spec.traits.generates:
            try:
                in_tokens(make_canaries(dataset.canaries), encoder)
            except InputError:
                raise RefusalError(
                    "canaries", "The site's canaries would be cut. Raise `training.max_length`."
                ) from None
            records += planted_records(dataset.canaries)
        # A tokenizer may know tokens that the model lacks, and on a GPU one of them would end the process.
        known = self._architecture.config.get_text_config().vocab_size
        examples = [
            example
            for example in encoder.encode(records)
            if example and all(max(each.ids) < known for each in example.windows)
        ]
        if len(examples) < len(records):
            log.warning("%s: %d rows give no usable tokens, and count as zero.", source, len(records) - len(examples))
        full = sum(len(example.ids) == encoder.max_length for example in examples)
        # A simulation says so itself, once for all its sites.
        if full and self._spec.cuts_texts and not dataset.rows:
            log.warning("%s: %d texts reach %d tokens, and are cut there.", source, full, encoder.max_length)
        return examples

    def _read(self, source: str, columns: Columns) -> tuple[dict[int, Record], tuple[str, ...]]:
        try:
            # A limit on size would let one more patient turn an answer into a failure.
            table = read_table(source, columns, UNLIMITED)
            found = to_records(table, columns, self._spec.task, self._spec.labels, strict=False)
        except MissingColumnError:
            raise RefusalError(
                "columns", f"The data set lacks a column that {self._spec.task} needs. `silotune site check` names it."
            ) from None
        except InputError as error:
            raise UnreadableError(f"{source} cannot be read. `silotune site check` says why.") from error
        if found.problems:
            log.warning("%d unusable rows count as zero. `silotune site check` shows them.", len(found.problems))
        if passed_over := sum(bool(record.ignored) for record in found.records):
            log.warning(
                "%d rows have codes or entities that the job lacks. `silotune site jobs` names them.", passed_over
            )
        return {record.row: record for record in found.records}, found.unusable


@lru_cache(maxsize=1)
def _engine_cache(architecture: Architecture, compute: Compute) -> FrozenCache:
    """One for all the sites that a worker serves. Without it, every round on the head would run the whole model."""
    return new_cache(compute)


def _keep(key: Hashable, make: Callable[[], Value]) -> Value:
    kept = _kept.get()
    if kept is None:
        return make()
    if key not in kept:
        kept[key] = make()
    return kept[key]
