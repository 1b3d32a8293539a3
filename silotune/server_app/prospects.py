"""Whether a job is worth its budget, from public values alone: declared sizes, budgets and the model's shape."""

import math
import time

import torch

from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.stages import stage_plans
from silotune.schema.base import Strict
from silotune.schema.messages import Account, Event
from silotune.server_app.setup import Setup
from silotune.strategies.noisy_sum import Contributor, Strength
from silotune.training.architecture import Architecture
from silotune.training.hardware import choose_device, choose_dtype

TOO_NOISY = 0.1
"""docs/jobs.md has the runs from which this was judged."""

_WEAKEST_GENERATION = 130.0
"""About the strength of the arm `domain-budgets` in recipes/imhi.toml."""

_TOKENS, _SECONDS_OF_TRIAL = 256, 0.2
_SHARE_IN_PRODUCTS = 0.5
"""About this much of a step is matrix products."""


class Prospects(Strict):
    noise_over_signal: float | None
    """Over the whole run, in the head if there is one. The signal is that of units that all agree."""
    units_needed: int | None
    """For that to be a tenth, at these budgets. With a fitted A, to match the weakest job that is known to learn."""
    seconds_a_round: float
    """Roughly, on this machine, for a round that trains the model at the largest site, were every text full length."""
    seconds_to_read: float
    """The same, for one pass of that site's texts through the frozen model."""


def prospects(setup: Setup) -> Prospects:
    spec, architecture = setup.spec, Architecture.of(setup.job)
    sizes = {name: site.datasets[spec.dataset].size for name, site in setup.simulation.sites.items()}
    strength, noise, shortfall = _strength(setup, sizes), None, None
    if strength and spec.stages and spec.stages.fit_a:
        # The harm that noise does to a fitted adapter does not grow with its size.
        shortfall = _WEAKEST_GENERATION / strength
    elif strength:
        head = sum(math.prod(slot.shape) for slot in architecture.slots if slot.kind == "head")
        noise = math.sqrt(head or architecture.size) / strength
        shortfall = noise / TOO_NOISY
    weights = {name: math.prod(architecture.features(name)) for name in architecture.linears}
    lowest = 0 if architecture.full else min(architecture.adapted.values(), default=architecture.depth)
    trained = sum(count for name, count in weights.items() if architecture.linears[name] >= lowest)
    if spec.traits.generates:
        text = architecture.config.get_text_config()
        trained += text.hidden_size * text.vocab_size
    a_weight = 2 * architecture.longest_row(spec.training) / _products_a_second(setup, architecture)
    units = spec.batch_size(max(sizes.values())) * spec.training.local_steps
    if spec.stages and "adapters" not in stage_plans(spec, setup.adapter_share):
        units = 0
    return Prospects(
        noise_over_signal=noise,
        units_needed=math.ceil(sum(sizes.values()) * shortfall) if shortfall else None,
        seconds_a_round=units * (3 if architecture.full else 2) * trained * a_weight,
        seconds_to_read=max(sizes.values()) * sum(weights.values()) * a_weight,
    )


def in_words(found: Prospects, setup: Setup) -> tuple[list[str], list[str]]:
    """Notes, and warnings."""
    length = Architecture.of(setup.job).longest_row(setup.spec.training)
    then = f"a round of training about {_duration(found.seconds_a_round)}"
    notes = [
        f"On this machine, the largest site needs about {_duration(found.seconds_to_read)} to read its texts once, and "
        f"{then if found.seconds_a_round else 'little for each round after that'}. That is a rough estimate for one "
        f"text of {length:,} tokens a unit, and shorter texts take less."
    ]
    if found.noise_over_signal is None:
        held = sum(site.datasets[setup.spec.dataset].size for site in setup.simulation.sites.values())
        weak = (
            "This job has more noise for its size than any generation job that is known to learn, so it may learn "
            f"little. It would take about {found.units_needed or 0:,} units in all, or larger budgets."
        )
        return notes, [weak] if (found.units_needed or 0) > held else []
    noise = (
        f"Over the whole run, the noise is {found.noise_over_signal:.1%} of the most signal that the data could give."
    )
    if found.noise_over_signal <= TOO_NOISY:
        return [f"{noise} Jobs with under {TOO_NOISY:.0%} usually learn.", *notes], []
    return notes, [
        f"{noise} That is too few patients for this budget, so expect a poor model. It would take about "
        f"{found.units_needed:,} units in all, or larger budgets, or fewer labels."
    ]


def _strength(setup: Setup, sizes: dict[str, int]) -> float | None:
    """The most signal of the whole run, over the noise in one weight."""
    spec, accounts = setup.spec, {name: each for name, each in setup.accounts.items() if each}
    if not accounts or mechanism_of(spec).trusts_server:
        return None
    whole = {name: Contributor(sizes[name], (), _as_one_release(account, setup)) for name, account in accounts.items()}
    return float(Strength.of(spec, whole).ratio[-1])


def _as_one_release(account: Account, setup: Setup) -> Event:
    """One sum over all units, with as much signal beside its noise as all of a site's releases together."""
    steps = setup.spec.site_rounds * setup.spec.training.local_steps
    local = Event(sample_rate=account.sample_rate, noise_multiplier=account.noise_multiplier, steps=steps)
    events = [each for stage, each in account.stages.items() if stage in ("head", "adapters")] or [local]
    precision = sum(each.steps * (each.sample_rate / each.noise_multiplier) ** 2 for each in events)
    return Event(sample_rate=1.0, noise_multiplier=precision**-0.5, steps=1)


def _products_a_second(setup: Setup, architecture: Architecture) -> float:
    """Operations a second, from timing a product of the size of one of the model's own."""
    device = choose_device(setup.job.compute)
    shape = max(map(architecture.features, architecture.linears), key=math.prod, default=(256, 256))
    weight = torch.ones(shape, device=device, dtype=choose_dtype(setup.job.compute, device))
    inputs, times = weight.new_ones(_TOKENS * (16 if device.type == "cuda" else 1), shape[1]), list[float]()
    while len(times) < 3 or (sum(times) < _SECONDS_OF_TRIAL and len(times) < 50):
        began = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)[0, 0].item()
        times.append(time.perf_counter() - began)
    return _SHARE_IN_PRODUCTS * 2 * len(inputs) * weight.numel() / min(times)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(2, round(seconds))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
