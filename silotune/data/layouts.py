"""Well-known layouts of files, which need no settings."""

from collections.abc import Collection, Iterable

from silotune.data.cells import fold
from silotune.data.readers.conll import DOCUMENT, has_documents
from silotune.schema.columns import Columns
from silotune.schema.tasks import TaskName, traits_of

KNOWN_NAMES = ("text", "prompt", "response", "messages", "instruction", "output", "conversations")


def with_layout(columns: Columns, task: TaskName, names: Iterable[str]) -> Columns:
    """`columns`, with the keys for Alpaca's or ShareGPT's column names if nothing else says what to read."""
    present = {fold(name) for name in names}
    named = columns.text or columns.prompt or columns.response or columns.messages
    if not traits_of(task).generates or named or present & {"text", "prompt", "messages"}:
        return columns
    if "conversations" in present:
        return Columns(messages="conversations").over(columns)
    if "instruction" in present:
        prompt = "{instruction}\n\n{input}" if "input" in present else "{instruction}"
        return Columns(prompt=prompt, response="{output}").over(columns)
    return columns


def with_documents(columns: Columns, notes: Collection[str]) -> Columns:
    """A CoNLL file's documents as the units, if it marks any and no unit is named. For whoever holds the file: at a
    site, nothing in the data may choose the unit."""
    return Columns(unit=DOCUMENT).over(columns) if has_documents(notes) and not columns.unit else columns
