"""Well-known layouts of files for generation, which need no settings."""

from collections.abc import Iterable

from silotune.data.cells import fold
from silotune.schema.columns import Columns, Task

KNOWN_NAMES = ("text", "prompt", "response", "messages", "instruction", "output", "conversations")


def with_layout(columns: Columns, task: Task, names: Iterable[str]) -> Columns:
    """`columns`, with the keys for Alpaca's or ShareGPT's column names if nothing else says what to read."""
    present = {fold(name) for name in names}
    named = columns.text or columns.prompt or columns.response or columns.messages
    if task != "generation" or named or present & {"text", "prompt", "messages"}:
        return columns
    if "conversations" in present:
        return Columns(messages="conversations").over(columns)
    if "instruction" in present:
        prompt = "{instruction}\n\n{input}" if "input" in present else "{instruction}"
        return Columns(prompt=prompt, response="{output}").over(columns)
    return columns
