"""How long records are, and how much of them training would cut. Nothing here imports PyTorch."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from silotune.data.inspect.profile import evenly
from silotune.data.record import Record
from silotune.schema.findings import Cut, Spread

_MEASURED = 2000
_CHARACTERS_A_TOKEN = 4
_RESERVE_TWO = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "longformer", "mpnet", "data2vec-text", "luke")


@dataclass(frozen=True)
class Ruler:
    max_length: int
    model: str | None = None
    """The id or folder whose tokenizer counts. Without one, tokens are estimated."""
    cuts: bool = True
    """False where every window of a long text is read."""

    @cached_property
    def tokenizer(self) -> Any:
        """None also where the model's tokenizer.json cannot be had."""
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(self._file("tokenizer.json")))
        except Exception:  # `tokenizers` raises nothing narrower.
            return None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def limit(self) -> int:
        """`max_length`, or what the model takes if that is less. `hub.positions` says the same, but needs PyTorch."""
        try:
            config = json.loads(self._file("config.json").read_bytes())
            config = config.get("text_config") or config
            rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
            unscaled = (config | rope).get("original_max_position_embeddings") if "long_factor" in rope else None
            most = unscaled or config.get("max_position_embeddings") or config.get("n_positions") or self.max_length
            return min(self.max_length, most - (2 if config.get("model_type") in _RESERVE_TWO else 0))
        except Exception:  # The hub's client raises many kinds.
            return self.max_length

    def said(self, records: Sequence[Record]) -> str | None:
        """How much of these is cut, if any."""
        cut = self.cut(records) if records else None
        if not (cut and cut.share_of_records):
            return None
        sample = f", in a sample of {cut.measured:,}" if cut.measured < len(records) else ""
        return (
            f"{cut.share_of_records:.1%} of the texts are cut at {cut.max_length:,} tokens, so "
            f"{cut.share_of_tokens:.1%} of all tokens are not read{sample}."
        )

    def _file(self, name: str) -> Path:
        if self.model is None:
            raise FileNotFoundError(name)
        if Path(self.model).is_dir():
            return Path(self.model, name)
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.model, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(self.model, name))

    def cut(self, records: Sequence[Record]) -> Cut:
        measured = evenly(records, _MEASURED)
        lengths = [self.tokens(record) for record in measured]
        excess = list(map(self.unread, measured, lengths))
        return Cut(
            max_length=self.limit,
            windows=not (self.cuts or any(excess)),
            tokenizer=self.model if self.tokenizer else None,
            measured=len(lengths),
            tokens=spread(lengths),
            share_of_records=sum(map(bool, excess)) / len(lengths),
            share_of_tokens=sum(excess) / max(1, sum(lengths)),
        )

    def unread(self, record: Record, length: int) -> int:
        """Of a record with so many tokens. Where windows are read, the shorter text of a pair has half of each."""
        if self.cuts or length <= self.limit or not record.pair:
            return max(0, length - self.limit) * self.cuts
        shorter = min(self.tokens(replace(record, text=text, pair=None)) for text in (record.text, record.pair))
        return max(0, shorter - self.limit // 2)

    def tokens(self, record: Record) -> int:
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
