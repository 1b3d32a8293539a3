"""How much of a round's sum in stages is signal, and how much is noise. Both follow from public values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.messages import Event
from silotune.schema.spec import JobSpec
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import unflatten


@dataclass(frozen=True)
class Contributor:
    size: int
    labels: Collection[str]
    planned: Event | None
    """The stage's releases at this site. None where it adds no data, as when its budget is spent."""


@dataclass(frozen=True)
class Strength:
    """An entry for each label's row of the head, and a last one for all else. The unit is one site's deviation."""

    signal: np.ndarray
    """What the sum would be, were the mean of the units' clipped vectors one clipping norm."""
    noise: np.ndarray
    units: int = 0
    """As the sites in the sum declare them."""

    @staticmethod
    def of(spec: JobSpec, cohort: Mapping[str, Contributor], noise_factor: float = 1.0) -> "Strength":
        mechanism = mechanism_of(spec)
        gain = mechanism.honest_sites(spec.privacy, len(cohort)) ** 0.5 / noise_factor
        signal, variance = np.zeros(len(spec.outputs) + 1), np.zeros(len(spec.outputs) + 1)
        for site in cohort.values():
            held = {*site.labels}
            trains = np.array([*(label in held for label in spec.outputs), True]) & (site.planned is not None)
            if site.planned:
                signal += trains * site.size * site.planned.sample_rate * gain / site.planned.noise_multiplier
            variance += 1 if mechanism.shares_noise else trains
        return Strength(signal, np.sqrt(variance), sum(site.size for site in cohort.values() if site.planned))

    @property
    def ratio(self) -> np.ndarray:
        """One over the deviation of the noise in that mean, in clipping norms."""
        return self.signal / np.maximum(self.noise, 1)


@dataclass(frozen=True)
class MeanGradient:
    """A round's sum as the mean of the units' clipped vectors, in clipping norms. Each array has its coordinates."""

    value: np.ndarray
    ratio: np.ndarray
    planned_ratio: np.ndarray
    architecture: Architecture
    places: np.ndarray
    """Of the coordinates, in the flat vector of all trainable weights."""

    @property
    def precision(self) -> np.ndarray:
        """Beside the plan's. It is lower when sites are missing or spent, and higher after feedback."""
        return np.square(self.ratio / np.maximum(self.planned_ratio, 1e-9))

    @property
    def length(self) -> float:
        """The norm without the noise's part, less three deviations of that estimate."""
        variance = np.where(self.ratio > 0, self.ratio, np.inf) ** -2
        return max(0.0, self.value @ self.value - variance.sum() - 3 * (2 * variance @ variance) ** 0.5) ** 0.5

    def flat(self, values: np.ndarray) -> torch.Tensor:
        flat = torch.zeros(self.architecture.size)
        flat[self.places] = torch.from_numpy(values).float()
        return flat

    def tensors(self, values: np.ndarray | None = None) -> Weights:
        return unflatten(self.architecture, self.flat(self.value if values is None else values))
