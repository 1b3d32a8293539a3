"""The secret matrices that mix a private text's hidden states with those of other texts, the supports.

With the sources stacked as H, the private one first, the messages are `B A H`. A is positive, and a sign vector v
has `v^T A = (1, 0, ...)`. So the key `v^T B^-1` takes the replies of a linear trunk to the private text's output.

The same key takes the messages to the private hidden states, so those lie in the messages' span whatever B is.
"""

from dataclasses import dataclass

import torch

from silotune.privacy.stream import SecureStream
from silotune.schema.split import Defence


@dataclass(frozen=True)
class Mixture:
    matrix: torch.Tensor
    """[rows, messages, sources]. Each message's weights sum to 1, which keeps it near real activations."""
    key: torch.Tensor
    """[rows, messages]."""

    def mix(self, sources: torch.Tensor) -> torch.Tensor:
        """From [rows, sources, positions, width] to [rows, messages, positions, width]."""
        return torch.einsum("rms,rstd->rmtd", self.matrix.to(sources), sources)

    def decode(self, replies: torch.Tensor) -> torch.Tensor:
        return torch.einsum("rm,rmtd->rtd", self.key.to(replies), replies)


def draw_mixture(defence: Defence, rows: int, stream: SecureStream) -> Mixture:
    """Afresh for every row."""
    count = defence.sources
    if defence.mixing == "off":
        return Mixture(torch.ones(rows, 1, 1), torch.ones(rows, 1))
    if defence.mixing == "naive":
        weights = _between(stream, 0.5, 1.5, rows, 1, count)
        return Mixture(weights / weights.sum(2, keepdim=True), torch.ones(rows, 1))
    if defence.mixing == "dense":
        matrix = _rotation(rows, count, stream)
        return Mixture(matrix, matrix[:, :, 0])
    signs, positive = signed_weights(rows, count, defence.support_weight, stream)
    blinding = _blinding(positive, defence.blinding, stream)
    return Mixture(blinding @ positive, torch.linalg.solve(blinding.mT, signs))


def signed_weights(rows: int, count: int, support: float, stream: SecureStream) -> tuple[torch.Tensor, torch.Tensor]:
    """v and A. In each column of A, the entries with a plus sum to those with a minus; in the first, to one more."""
    plus = torch.arange(count) < (count + 1) // 2
    negative = _between(stream, 0.5, 1.5, rows, 1, count) * support
    negative[..., 0] = _between(stream, 0.05, 0.25, rows, 1)
    totals = negative + (torch.arange(count) == 0), negative
    shares = _between(stream, 0.25, 1.0, rows, count, count)
    parts = [shares[:, side] / shares[:, side].sum(1, keepdim=True) for side in (plus, ~plus)]
    positive = torch.cat([part * total for part, total in zip(parts, totals, strict=True)], dim=1)
    return (2.0 * plus.double() - 1).expand(rows, count), positive


def _blinding(positive: torch.Tensor, size: float, stream: SecureStream) -> torch.Tensor:
    """B: scale each message's weights to sum to 1, stir the messages a little, and shuffle them, signs and all."""
    rows, count, _ = positive.shape
    stir = _between(stream, -1, 1, rows, count, count)
    stir -= stir.mean(2, keepdim=True)
    # Each row's entries add up to less than 1 in size, so the sum with the identity has an inverse.
    stir *= 2 * size / stir.abs().sum(2, keepdim=True).clamp(min=1e-9)
    blinding = (torch.eye(count) + stir) / positive.sum(2)[:, None]
    return blinding.take_along_dim(_between(stream, 0, 1, rows, count, 1).argsort(1), dim=1)


def _rotation(rows: int, count: int, stream: SecureStream) -> torch.Tensor:
    """The product `B A`, drawn uniformly from the orthogonal matrices whose rows and columns sum to 1.

    B may be any invertible matrix, so the product can be drawn directly, and the key is the first row of its inverse.
    An orthogonal product gives the messages the mean and covariance of real hidden states, and has a key of length 1,
    which does not magnify the trunk's errors. It treats all sources alike, so none stands out as the private one.
    """
    mean = torch.full((count, count), 1 / count, dtype=torch.float64)
    centring = torch.eye(count) - mean
    noise = stream.normal(rows * count**2).view(rows, count, count) / count**0.5
    left, _, right = torch.linalg.svd(mean + centring @ noise @ centring)
    return left @ right


def _between(stream: SecureStream, low: float, high: float, *shape: int) -> torch.Tensor:
    return low + (high - low) * stream.uniform(torch.Size(shape).numel()).view(shape)
