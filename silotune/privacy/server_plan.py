"""PowerDP's noise, which a TRUSTED server adds. The sites send it their updates as they are.

The server clips each site's change to `clip_norm`, and divides the sum by the job's number of sites. If one site's
data changes, that mean moves by at most `2 * clip_norm / sites`. A round makes a fixed number of Gaussian releases
about the mean, each with `sqrt(releases)` times the round's noise multiplier. Together they are exactly one Gaussian
release at that multiplier (Dong, Roth and Su, 2022). They share one sample of units, so they are charged as one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from silotune.privacy.plan import Plan
from silotune.privacy.stream import SecureStream
from silotune.schema.messages import Event
from silotune.schema.settings import PowerDP

Release = Callable[[np.ndarray], np.ndarray]
"""Adds fresh noise to each array that it is given. The sensitivity bounds all of those arrays jointly."""

# Bases are orthonormal only up to rounding. Clipping this far inside the bound keeps the products within it.
_MARGIN = 1 - 1e-9


@dataclass(frozen=True)
class ServerPlan:
    """One round's clipping, noise and accounting event. No field may depend on the data."""

    settings: PowerDP
    sites: int
    """All the job's sites. One that does not answer counts as zero."""
    noise_multiplier: float
    has_head: bool
    stream: SecureStream = field(default_factory=SecureStream, repr=False, compare=False)

    @property
    def event(self) -> Event:
        return Event(sample_rate=self.settings.rate, noise_multiplier=self.noise_multiplier, steps=1)

    @property
    def signal_norm(self) -> float:
        """The bound on what the noise is added to."""
        settings = self.settings
        if settings.noise == "output":
            return settings.factor_norm or math.sqrt(2 * settings.clip_norm)
        return settings.clip_norm

    @property
    def sensitivities(self) -> list[float]:
        """Of the round's releases, in order."""
        settings = self.settings
        of_mean = 2 * settings.clip_norm / self.sites
        # A projection on a public orthonormal basis moves no more than the mean does. The head was clipped with the
        # adapters, so it goes out with the first release at no cost.
        if settings.noise == "products":
            return [of_mean] * (2 * settings.iterations)
        if settings.noise == "input":
            return [of_mean]
        # A basis or factor that is computed from the private mean can jump. All that holds is that both its values
        # lie within the bound, whatever the number of sites.
        jumping = [2 * self.signal_norm] * (2 if settings.noise == "paper" else 1)
        return jumping + [of_mean] * self.has_head

    @property
    def deviations(self) -> list[float]:
        """Of each coordinate of each release."""
        sensitivities = self.sensitivities
        return [self.noise_multiplier * math.sqrt(len(sensitivities)) * each for each in sensitivities]

    def share(self, norm: float) -> float:
        """The weight in the mean of a site whose change is no longer than `norm`."""
        return shrinking(norm, self.settings.clip_norm) / self.sites

    def releases(self) -> Iterator[Release]:
        """There are no more than were paid for."""
        return (self._release(deviation) for deviation in self.deviations)

    def _release(self, deviation: float) -> Release:
        gaussian = Plan(1, 1.0, 1.0, deviation, 1, 1, self.stream)

        def release(values: np.ndarray) -> np.ndarray:
            flat = torch.from_numpy(np.array(values, dtype=np.float64).ravel())
            return gaussian.add_noise(flat).double().numpy().reshape(values.shape)

        return release


def shrinking(norm: float, bound: float) -> float:
    """The factor that brings `norm` within `bound`. What is not finite counts as zero."""
    if not math.isfinite(norm):
        return 0.0
    return 1.0 if norm <= bound * _MARGIN else bound * _MARGIN / norm
