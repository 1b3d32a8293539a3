"""A sample of a run's traffic, kept by the client together with the truth, so that attacks on it can be scored."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError

from silotune.errors import InputError
from silotune.schema.split_run import RecordedStep
from silotune.split.step import Exchange
from silotune.split.tuning import load_tensors, save_tensors

_ROWS, _STEPS = 100, 25


@dataclass(frozen=True)
class Seen:
    """What the server has of one row, each as [messages, positions, width]. The attacks get nothing else."""

    messages: torch.Tensor
    replies: torch.Tensor
    gradients: torch.Tensor | None


@dataclass(frozen=True)
class Truth:
    ids: torch.Tensor
    places: list[int]
    hidden: torch.Tensor
    key: torch.Tensor
    label: int | None


class Recorder:
    """About a hundred rows from steps spread over the run, but not the first, where a new head gives no gradient."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder = folder
        self._steps = set(np.linspace(min(1, steps - 1), steps - 1, _STEPS).round().astype(int).tolist())
        self._rows = math.ceil(_ROWS / len(self._steps))

    def record(self, step: int, exchanges: list[Exchange]) -> None:
        if step not in self._steps:
            return
        rows = [(exchange, row) for exchange in exchanges for row in range(len(exchange.examples))]
        chosen = [rows[at] for at in sorted(np.random.default_rng(step).permutation(len(rows))[: self._rows])]
        tensors: dict[str, torch.Tensor] = {}
        for number, (exchange, row) in enumerate(chosen):
            sent, shape = exchange.sent, exchange.sent.mixture.key.shape
            seen = {"messages": sent.messages, "replies": exchange.replies, "gradients": exchange.gradients}
            parts = {name: value.unflatten(0, shape) for name, value in seen.items() if value is not None}
            parts |= {"ids": sent.layout.ids, "hidden": sent.private, "key": sent.mixture.key}
            tensors |= {f"{number}/{name}": value[row].clone() for name, value in parts.items()}
        header = RecordedStep(
            places=[exchange.sent.layout.places[row] for exchange, row in chosen],
            labels=[exchange.examples[row].record.label for exchange, row in chosen],
        )
        save_tensors(self._folder / f"step-{step:08}.safetensors", tensors, header.model_dump_json())


def read_transcript(folder: Path) -> list[tuple[Seen, Truth]]:
    rows = []
    for file in sorted(folder.glob("step-*.safetensors")):
        try:
            tensors, text = load_tensors(file)
            header = RecordedStep.model_validate_json(text)
            for number, (places, label) in enumerate(zip(header.places, header.labels, strict=True)):
                messages, replies, hidden, key = (
                    tensors[f"{number}/{name}"].float() for name in ("messages", "replies", "hidden", "key")
                )
                gradients = tensors.get(f"{number}/gradients")
                seen = Seen(messages, replies, None if gradients is None else gradients.float())
                rows.append((seen, Truth(tensors[f"{number}/ids"], places, hidden, key, label)))
        except (OSError, SafetensorError, KeyError, ValueError):
            raise InputError(f"{file} is damaged, or was written by a newer Silotune. Remove it.") from None
    if not rows:
        raise InputError(f"{folder.parent} has no transcript. Train with --record to keep one.")
    return rows
