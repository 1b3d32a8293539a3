"""Micro-batches: rows laid end to end as one sequence of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch

from silotune.data.prompt import Prompt
from silotune.data.record import Example
from silotune.training.hardware import to_device


@dataclass(frozen=True)
class Run:
    """Adjacent rows of one width, which can be viewed as a [rows, width, ...] block."""

    rows: int
    width: int
    real: torch.Tensor | None = None
    """[rows, width], false on padding; None where there is no padding."""

    @property
    def tokens(self) -> int:
        return self.rows * self.width


class MicroBatch:
    """On a CPU each length is a run of its own, so no token is padding. A GPU gains more from fewer kernels than
    it loses to padding, and gets a single run."""

    def __init__(
        self, examples: Sequence[Example], device: torch.device, pad_id: int, prompt: Prompt | None = None
    ) -> None:
        self.examples = examples
        self.device = device
        self.memo: dict[str, Any] = {}
        """Values that every layer needs and the first one computes."""
        self._pad_id, self._prompt = pad_id, prompt
        self.lengths = [len(example.ids) for example in examples]
        self.widths = [max(self.lengths)] * len(examples) if pads(device) else self.lengths
        self.starts = [0, *accumulate(self.widths)][:-1]
        self.runs = [Run(len(list(rows)), width) for width, rows in groupby(self.widths)]
        if self.widths != self.lengths:
            real = np.arange(self.widths[0]) < np.array(self.lengths)[:, None]
            self.runs = [Run(len(examples), self.widths[0], self.tensor(real))]

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def ids(self) -> torch.Tensor:
        return self._laid_out([example.ids for example in self.examples], self._pad_id)

    @cached_property
    def type_ids(self) -> torch.Tensor:
        return self._laid_out([example.type_ids for example in self.examples], 0)

    @cached_property
    def positions(self) -> torch.Tensor:
        return self.tensor(np.concatenate([np.arange(width) for width in self.widths]))

    @cached_property
    def firsts(self) -> torch.Tensor:
        """Where each row's first token lies."""
        return self.tensor(self.starts)

    @cached_property
    def lasts(self) -> torch.Tensor:
        """Where each row's last token lies that is not the padding token, which is the one that transformers pools."""
        ends = [next((i for i in range(len(e.ids))[::-1] if e.ids[i] != self._pad_id), 0) for e in self.examples]
        return self.tensor([start + end for start, end in zip(self.starts, ends, strict=True)])

    def read_at(self, *, causal: bool) -> torch.Tensor:
        """Where the one token of each row lies that a classifier reads."""
        if self._prompt is None:
            return self.lasts if causal else self.firsts
        places = (self._prompt.position(example.ids) for example in self.examples)
        return self.tensor([start + place for start, place in zip(self.starts, places, strict=True)])

    def blocks(self, values: torch.Tensor) -> list[torch.Tensor]:
        """[tokens, ...] as one [rows, width, ...] view for each run."""
        parts = values.split([run.tokens for run in self.runs]) if len(self.runs) > 1 else [values]
        return [part.unflatten(0, (run.rows, run.width)) for part, run in zip(parts, self.runs, strict=True)]

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        return to_device(torch.as_tensor(values, dtype=dtype), self.device)

    def _laid_out(self, rows: list[tuple[int, ...]], fill: int) -> torch.Tensor:
        values = np.full(sum(self.widths), fill, dtype=np.int64)
        for start, row in zip(self.starts, rows, strict=True):
            values[start : start + len(row)] = row
        return self.tensor(values)


def pads(device: torch.device) -> bool:
    return device.type == "cuda"


def spans(lengths: Sequence[int], max_tokens: int, max_rows: int, padded: bool) -> Iterator[slice]:
    """Cut rows, in order, into micro-batches within both limits. A row over the limit goes alone."""
    start = total = longest = 0
    for index, length in enumerate(lengths):
        total, longest = total + length, max(longest, length)
        tokens = longest * (index - start + 1) if padded else total
        if index > start and (tokens > max_tokens or index - start == max_rows):
            yield slice(start, index)
            start, total, longest = index, length, length
    if lengths:
        yield slice(start, len(lengths))
