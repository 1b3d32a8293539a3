"""How long records are, and how much of them training would cut. Nothing here imports PyTorch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from silotune.data.inspect.profile import evenly
from silotune.data.record import Record
from silotune.schema.findings import Cut, Spread

_MEASURED = 2000
_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class Ruler:
    max_length: int
    model: str | None = None
    """The id or folder whose tokenizer counts. Without one, tokens are estimated."""

    @cached_property
    def tokenizer(self) -> Any:
        """None also where the model's tokenizer.json cannot be had."""
        if self.model is None:
            return None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from tokenizers import Tokenizer

        try:
            file = Path(self.model, "tokenizer.json")
            if not file.parent.is_dir():
                cached = try_to_load_from_cache(self.model, file.name)
                file = Path(cached if isinstance(cached, str) else hf_hub_download(self.model, file.name))
            tokenizer = Tokenizer.from_file(str(file))
        except Exception:  # `tokenizers` raises nothing narrower.
            return None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def cut(self, records: Sequence[Record]) -> Cut:
        lengths = [self._tokens(record) for record in evenly(records, _MEASURED)]
        excess = [max(0, length - self.max_length) for length in lengths]
        return Cut(
            max_length=self.max_length,
            tokenizer=self.model if self.tokenizer else None,
            measured=len(lengths),
            tokens=spread(lengths),
            share_of_records=sum(map(bool, excess)) / len(lengths),
            share_of_tokens=sum(excess) / max(1, sum(lengths)),
        )

    def _tokens(self, record: Record) -> int:
        if self.tokenizer is None:
            return math.ceil(characters(record) / _CHARACTERS_A_TOKEN)
        if record.turns:
            return len(self.tokenizer.encode("\n\n".join(texts_of(record))))
        return len(self.tokenizer.encode(record.text, record.pair or None))


def texts_of(record: Record) -> tuple[str, ...]:
    return tuple(turn.content for turn in record.turns) if record.turns else (record.text, record.pair or "")


def characters(record: Record) -> int:
    return sum(map(len, texts_of(record)))


def spread(values: Iterable[int]) -> Spread:
    ordered = sorted(values)
    median, p95 = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.95))
    return Spread(least=ordered[0], median=median, p95=p95, most=ordered[-1])
