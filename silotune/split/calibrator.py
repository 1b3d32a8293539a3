"""The small residual network that moves a decoded output towards the trunk's true one."""

import copy

import torch
from torch import nn

_HIDDEN, _BATCH, _EPOCHS = 128, 256, 12
_OUTLIER = 5


class Calibrator(nn.Module):
    """It reads each position's decoded output and the clean input that the client kept, and starts as the identity.

    The first position is left alone: it is many times larger than the rest, and would be all that the fit saw.
    """

    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(2 * width))
        self.register_buffer("spread", torch.zeros(2 * width))
        self.gains = nn.Parameter(torch.zeros(2 * width))
        self.down, self.up = nn.Linear(2 * width, _HIDDEN), nn.Linear(_HIDDEN, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)
        self.requires_grad_(False)

    def forward(self, decoded: torch.Tensor, clean: torch.Tensor, offset: int = 0) -> torch.Tensor:
        """[rows, positions, width]."""
        later = torch.arange(offset, offset + decoded.shape[1], device=decoded.device) > 0
        return decoded + later[:, None] * self._correction(torch.cat([decoded, clean], dim=-1))

    def fit(self, decoded: torch.Tensor, clean: torch.Tensor, true: torch.Tensor) -> tuple[float, float]:
        """By mean squared error, on public rows. An eighth of them choose the epoch, and another measure the result.

        Returns the error before and after correction, relative to the spread of the true outputs.
        """
        usual = _usual(decoded) & _usual(true)
        inputs, errors = torch.cat([decoded, clean], dim=-1), true - decoded
        if not self.spread.any():
            self.mean, self.spread = inputs[usual].mean(0), inputs[usual].std(0) + 1e-6
        held = max(1, len(inputs) // 8)
        parts = zip(
            *(each.split([held, held, len(inputs) - 2 * held]) for each in (inputs, errors, usual)), strict=True
        )
        measuring, choosing, (x, y) = ((given[kept], wanted[kept]) for given, wanted, kept in parts)
        best, state = float(self._loss(*choosing)), copy.deepcopy(self.state_dict())
        adam = torch.optim.AdamW([*self.down.parameters(), *self.up.parameters()], 2e-3, weight_decay=0.1, fused=True)
        adam.add_param_group({"params": [self.gains], "lr": 2e-2})
        for _ in range(_EPOCHS):
            self.requires_grad_(True)
            with torch.enable_grad():
                for batch in torch.randperm(len(x)).split(_BATCH):
                    self._loss(x[batch], y[batch]).backward()
                    adam.step()
                    adam.zero_grad()
            self.requires_grad_(False)
            if (loss := float(self._loss(*choosing))) < best:
                best, state = loss, copy.deepcopy(self.state_dict())
        self.load_state_dict(state)
        variance = true[usual].var(0).mean()
        return float((measuring[1].square().mean() / variance).sqrt()), float(
            (self._loss(*measuring) / variance).sqrt()
        )

    def _correction(self, inputs: torch.Tensor) -> torch.Tensor:
        width, even = inputs.shape[-1] // 2, (inputs - self.mean) / self.spread.clamp(min=1e-6)
        scaled = (even * self.gains).unflatten(-1, (2, width)).sum(-2)
        return (scaled + self.up(nn.functional.gelu(self.down(even))) / 4) * self.spread[:width]

    def _loss(self, inputs: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
        return (self._correction(inputs) - errors).square().mean()


def _usual(hidden: torch.Tensor) -> torch.Tensor:
    """[rows, positions]: the later positions of ordinary size. Some models now and then make one as large as the first,
    and a few of those would outweigh all the others in a squared error."""
    sizes = hidden.norm(dim=-1)
    usual = sizes <= _OUTLIER * sizes[:, 1:].median()
    usual[:, 0] = False
    return usual
