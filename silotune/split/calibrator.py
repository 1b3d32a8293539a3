"""The small residual network that moves a decoded output towards the trunk's true one."""

import copy

import torch
from torch import nn

_HIDDEN, _BATCH, _EPOCHS = 128, 256, 12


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
        inputs, errors = torch.cat([decoded, clean], dim=-1)[:, 1:], (true - decoded)[:, 1:]
        if not self.spread.any():
            self.mean, self.spread = inputs.mean((0, 1)), inputs.std((0, 1)) + 1e-6
        held = max(1, len(inputs) // 8)
        sizes = [held, held, len(inputs) - 2 * held]
        pairs = zip(inputs.split(sizes), errors.split(sizes), strict=True)
        measuring, choosing, (x, y) = ((given.flatten(0, 1), wanted.flatten(0, 1)) for given, wanted in pairs)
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
        variance = true[:, 1:].var((0, 1)).mean()
        return float((measuring[1].square().mean() / variance).sqrt()), float(
            (self._loss(*measuring) / variance).sqrt()
        )

    def _correction(self, inputs: torch.Tensor) -> torch.Tensor:
        width, even = inputs.shape[-1] // 2, (inputs - self.mean) / self.spread.clamp(min=1e-6)
        scaled = (even * self.gains).unflatten(-1, (2, width)).sum(-2)
        return (scaled + self.up(nn.functional.gelu(self.down(even))) / 4) * self.spread[:width]

    def _loss(self, inputs: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
        return (self._correction(inputs) - errors).square().mean()
