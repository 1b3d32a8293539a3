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


@dataclass(frozen=True)
class Shape:
    """The public size of a pass. What its rows leave free is filler, which no row reads."""

    tokens: int
    slots: int
    """For tensors that have one position for each row. It is always less than `tokens`."""


class MicroBatch:
    """With a `shape`, every row is a run of its own. Without one, rows of equal length share a run on a CPU, so no
    token is padding. A GPU gains more from fewer kernels than it loses to padding, and gets a single run."""

    def __init__(
        self,
        examples: Sequence[Example],
        device: torch.device,
        pad_id: int,
        prompt: Prompt | None = None,
        *,
        isolated: bool = False,
        shape: Shape | None = None,
    ) -> None:
        self.examples, self.device, self.shape = examples, device, shape
        self.isolated = isolated
        """Whether every bit of a row's results must follow from that row alone."""
        self.memo: dict[str, Any] = {}
        """Values that every layer needs and the first one computes."""
        self._pad_id, self._prompt = pad_id, prompt
        self.lengths = [len(example.ids) for example in examples]
        self.widths = [max(self.lengths)] * len(examples) if pads(device) and not shape else self.lengths
        *self.starts, self._used = accumulate(self.widths, initial=0)
        self.tokens = shape.tokens if shape else self._used
        if shape:
            self.runs = [Run(1, width) for width in self.widths]
        elif self.widths == self.lengths:
            self.runs = [Run(len(list(rows)), width) for width, rows in groupby(self.widths)]
        else:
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
        return self._laid_out([range(width) for width in self.widths], 0)

    def read(self, values: torch.Tensor, *, causal: bool) -> torch.Tensor:
        """From [tokens, ...] to the one token of each row that a classifier reads."""
        places = (self._place(example.ids, causal) for example in self.examples)
        return self.in_slots(values[self.tensor([sum(pair) for pair in zip(self.starts, places, strict=True)])])

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """From [tokens, width] to the mean of each row's tokens, in fp32."""
        means = []
        for run, block in zip(self.runs, self.blocks(values.float()), strict=True):
            if run.real is None:
                means.append(block.mean(1))
            else:
                means.append(block.where(run.real[:, :, None], 0.0).sum(1) / run.real.sum(1, keepdim=True))
        return self.in_slots(torch.cat(means))

    def in_slots(self, values: torch.Tensor) -> torch.Tensor:
        """[rows, ...], with filler up to the shape's slots."""
        return _filled([values], self.shape.slots) if self.shape else values

    def joined(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The tokens of all rows, in order, with filler up to the shape."""
        return _filled(parts, self.tokens)

    def blocks(self, values: torch.Tensor) -> list[torch.Tensor]:
        """[tokens, ...] as one [rows, width, ...] view for each run."""
        sizes = [run.tokens for run in self.runs]
        parts = [values] if sizes == [self.tokens] else values.split([*sizes, self.tokens - self._used])[:-1]
        return [part.unflatten(0, (run.rows, run.width)) for part, run in zip(parts, self.runs, strict=True)]

    def bags(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For `embedding_bag`, the tokens of every row `count` times over, and where each bag starts."""
        if (key := f"bags {count}") not in self.memo:
            starts = np.add.outer(self._used * np.arange(count), self.starts).ravel()
            self.memo[key] = self.tensor(np.tile(np.arange(self._used), count)), self.tensor(starts)
        return self.memo[key]

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        return to_device(torch.as_tensor(values, dtype=dtype), self.device)

    def _place(self, ids: tuple[int, ...], causal: bool) -> int:
        if self._prompt:
            return self._prompt.position(ids)
        # transformers pools a causal model at the last token that is not the padding token.
        return next((at for at in range(len(ids))[::-1] if ids[at] != self._pad_id), 0) if causal else 0

    def _laid_out(self, rows: Sequence[Sequence[int]], fill: int) -> torch.Tensor:
        values = np.full(self.tokens, fill, dtype=np.int64)
        for start, row in zip(self.starts, rows, strict=True):
            values[start : start + len(row)] = row
        return self.tensor(values)


def _filled(parts: Sequence[torch.Tensor], length: int) -> torch.Tensor:
    if free := length - sum(len(part) for part in parts):
        parts = [*parts, parts[0].new_zeros(free, *parts[0].shape[1:])]
    return torch.cat(tuple(parts)) if len(parts) > 1 else parts[0]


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
