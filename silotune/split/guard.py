"""What the client does to tokens, hidden states and gradients before they leave. Every secret is the stream's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from silotune.data.probe import PROBE_TEXTS
from silotune.data.readers.table import read_table
from silotune.errors import InputError
from silotune.privacy.stream import SecureStream
from silotune.schema.columns import Columns
from silotune.schema.split import Defence
from silotune.split.mixing import Mixture, draw_mixture

_LEAST_TOKENS, _MOST_TOKENS = 1000, 1_000_000
# The correction that gradient noise assumes where the calibrator makes none.
_LEAST_CORRECTION = 0.1

Front = Callable[[torch.Tensor], torch.Tensor]
"""The client's first layers: from [rows, positions] token ids to hidden states."""


@dataclass(frozen=True)
class Corpus:
    """A text file as one run of tokens."""

    ids: torch.Tensor
    starts: torch.Tensor
    """The places where a passage may begin."""


def public_tokens(path: str | None, tokenizer: Any) -> torch.Tensor:
    """A text file as one run of tokens. With no file, a few built-in sentences."""
    return (_read(path, "public", tokenizer) if path else _tokenized(PROBE_TEXTS, tokenizer)).ids


def secret_supports(path: str | None, tokenizer: Any) -> Corpus | None:
    """Its passages begin where a line does. One that began in mid-sentence could be told from a private row."""
    return _read(path, "supports", tokenizer) if path else None


def _read(path: str, key: str, tokenizer: Any) -> Corpus:
    lines = [row["text"] for row in read_table(path, Columns(file_format="text")).rows if "text" in row]
    corpus = _tokenized(lines, tokenizer)
    if len(corpus.ids) < _LEAST_TOKENS:
        raise InputError(
            f"{path} has {len(corpus.ids):,} tokens, and `data.{key}` needs {_LEAST_TOKENS:,}. Use a longer text."
        )
    return corpus


def _tokenized(lines: Sequence[str], tokenizer: Any) -> Corpus:
    ids: list[int] = []
    starts = []
    for start in range(0, len(lines), 512):
        part = [line.encode(errors="replace").decode() for line in lines[start : start + 512]]
        for line in tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]:
            starts.append(len(ids))
            ids += line
        if len(ids) >= _MOST_TOKENS:
            break
    return Corpus(torch.tensor(ids), torch.tensor(starts))


@dataclass(frozen=True)
class Layout:
    ids: torch.Tensor
    """[rows, positions]: the private tokens among secret ones, all rows filled to one length."""
    places: list[list[int]]
    """Where each row's own tokens lie."""


class Guard:
    def __init__(
        self,
        defence: Defence,
        public: torch.Tensor,
        tokenizer: Any,
        positions: int,
        front: Front,
        stream: SecureStream,
        secret: Corpus | None = None,
    ) -> None:
        """`front` is the public model's, and only measures the usual size of hidden states.

        Supports, inserted tokens and filling come from `secret`, or without it from the public text.
        """
        self.defence, self._positions, self._stream = defence, positions, stream
        self._public = Corpus(public, torch.arange(len(public)))
        self._cover = secret or self._public
        self._pad: int = tokenizer.pad_token_id
        self._start: int | None = tokenizer.bos_token_id
        self.opening = public[torch.arange(256) % len(public)].view(8, 32)
        """The start of the public text, for measurements that should be the same in every run."""
        with torch.no_grad():
            squares = front(self.opening).float().square().mean((0, 2))
        # Most models make the first position far larger than the rest.
        self._first_square, self._square = float(squares[0]), float(squares[1:].median())

    def passages(self, rows: int, length: int) -> torch.Tensor:
        """Secretly chosen stretches of the public text."""
        return self._stretches(self._public, rows, length)

    def cover(self, rows: int, length: int) -> torch.Tensor:
        """Secretly chosen stretches of the text that private rows are hidden among."""
        return self._stretches(self._cover, rows, length)

    def lay_out(self, texts: Sequence[Sequence[int]]) -> Layout:
        places = [self._places(len(text)) for text in texts]
        shape = len(texts), max(row[-1] for row in places) + 1
        ids = self.cover(*shape) if self.defence.needs_public_text else torch.full(shape, self._pad)
        for row, text, at in zip(ids, texts, places, strict=True):
            # One by one. Were they the filling's own passage, finding that in the public text would show them all.
            row[: at[-1]] = self._cover.ids[self._below(len(self._cover.ids), at[-1])]
            row[at] = torch.tensor(text)
        return Layout(ids, places)

    def inserts(self, count: int) -> torch.Tensor:
        """For each of so many tokens, whether a secret one goes before it."""
        return self._stream.uniform(count) <= self.defence.insertion

    def supports(self, ids: torch.Tensor) -> torch.Tensor:
        """[rows, sources - 1, positions]. They are as long as the private rows, and share any start token."""
        others = 0 if self.defence.mixing == "off" else self.defence.sources - 1
        length = ids.shape[1]
        chosen = self.cover(len(ids) * others, length).view(len(ids), others, length)
        if self._start is not None:
            chosen[ids[:, 0] == self._start, :, 0] = self._start
        return chosen

    def mixture(self, rows: int) -> Mixture:
        return draw_mixture(self.defence, rows, self._stream)

    def noised(self, hidden: torch.Tensor, offset: int = 0) -> torch.Tensor:
        """Clip each row to the norm that public text has, and add Gaussian noise."""
        if not self.defence.activation_noise:
            return hidden
        _, length, width = hidden.shape
        bound = (width * (self._square * (length - 1) + (self._square if offset else self._first_square))) ** 0.5
        return _clipped(hidden, bound) + self._noise(hidden) * (self.defence.activation_noise * self._square**0.5)

    def messages(self, private: torch.Tensor, supports: torch.Tensor, mixture: Mixture, front: Front) -> torch.Tensor:
        """[rows, messages, positions, width], from the private rows' hidden states after `noised`."""
        sources = private[:, None]
        if supports.numel():
            with torch.no_grad():
                others = front(supports.flatten(0, 1)).float().unflatten(0, supports.shape[:2])
            sources = torch.cat([sources, others], dim=1)
        return mixture.mix(sources)

    def gradients(self, gradient: torch.Tensor, mixture: Mixture, correction: torch.Tensor) -> torch.Tensor:
        """What is sent for each message, given each row's gradient at its decoded output.

        `correction` is the size of the calibrator's change to each row, relative to the row. It stands in for the
        decoding error, which cannot be known for private text.
        """
        defence, key = self.defence, mixture.key.to(gradient)[:, :, None, None]
        if defence.gradient_clip:
            gradient = _clipped(gradient, defence.gradient_clip)
            size = torch.full_like(correction, defence.gradient_clip / gradient[0].numel() ** 0.5)
        else:
            size = gradient.square().mean((1, 2)).sqrt() * (_LEAST_CORRECTION + correction)
        sent = key * gradient[:, None]
        if defence.decoys:
            sent = sent + defence.decoys * self._decoys(gradient, key)
        if defence.gradient_noise:
            sent = sent + self._noise(sent) * (defence.gradient_noise * size)[:, None, None, None]
        return sent

    def _decoys(self, gradient: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """Gradients along secret other keys, as large as the real one at every position, so that no direction and
        no position stands out. Their mean is zero, so training sees them as noise."""
        rows, count = key.shape[:2]
        fake = self._noise(gradient[:, None].expand(-1, count - 1, -1, -1))
        fake = fake * gradient.square().mean(2, keepdim=True).sqrt()[:, None]
        turned = torch.cat([key[..., 0], self._noise(key.new_empty(rows, count, count - 1))], dim=2)
        across = torch.linalg.qr(turned).Q[..., 1:] * key.norm(dim=1)
        return torch.einsum("rmo,rotd->rmtd", across, fake)

    def _stretches(self, corpus: Corpus, rows: int, length: int) -> torch.Tensor:
        starts = corpus.starts[self._below(len(corpus.starts), rows)]
        return corpus.ids[(starts[:, None] + torch.arange(length)) % len(corpus.ids)]

    def _below(self, limit: int, count: int) -> torch.Tensor:
        return (self._stream.uniform(count) * limit).long() % limit

    def _places(self, length: int) -> list[int]:
        before = self.inserts(length)
        before[0] = False
        return (torch.arange(length) + before.cumsum(0).clamp(max=self._positions - length)).tolist()

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return self._stream.normal(like.numel(), like.device).view(like.shape).to(like)


def _clipped(rows: torch.Tensor, bound: float) -> torch.Tensor:
    norms = torch.linalg.vector_norm(rows, dim=(1, 2), keepdim=True)
    return rows * (bound / norms.clamp(min=bound))
