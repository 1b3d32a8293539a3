"""How much of a round's sum in stages is signal, and how much is noise. Both follow from public values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.messages import Event
from silotune.schema.spec import JobSpec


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

    @staticmethod
    def of(spec: JobSpec, cohort: Mapping[str, Contributor], noise_factor: float = 1.0) -> "Strength":
        mechanism = mechanism_of(spec)
        gain = mechanism.honest_sites(spec.privacy, len(cohort)) ** 0.5 / noise_factor
        signal, variance = np.zeros(len(spec.labels) + 1), np.zeros(len(spec.labels) + 1)
        for site in cohort.values():
            held = {*site.labels}
            trains = np.array([*(label in held for label in spec.labels), True]) & (site.planned is not None)
            if site.planned:
                signal += trains * site.size * site.planned.sample_rate * gain / site.planned.noise_multiplier
            variance += 1 if mechanism.shares_noise else trains
        return Strength(signal, np.sqrt(variance))

    @property
    def ratio(self) -> np.ndarray:
        """One over the deviation of the noise in that mean, in clipping norms."""
        return self.signal / np.maximum(self.noise, 1)
