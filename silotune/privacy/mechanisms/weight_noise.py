"""FedMentor's mechanism as its summaries describe it. It gives NO FORMAL GUARANTEE.

Noise is added to the trained weights, with no clipping and no composition. Nothing bounds what one unit can do, so
the `epsilon` that sets the noise is a dial, not a bound.
"""

from silotune.privacy.mechanisms.base import Mechanism, SiteRound, Tensors
from silotune.privacy.mechanisms.wording import unprotected
from silotune.schema.run import Guarantee

BASE_DEVIATION = 0.01

_WARNING = "This run has no formal guarantee: noise was added to its weights with no clipping or accounting."


def _site_round(site: SiteRound) -> tuple[int, Tensors]:
    assert site.epsilon is not None
    plan, factor = site.plain_plan(), max(site.noise_factor, site.spec.noise_floor)
    update = site.with_noise(site.train(plan), factor * BASE_DEVIATION / site.epsilon)
    site.record_unbounded()
    return plan.steps, site.on_wire(update)


MECHANISM = Mechanism(
    name="weight-noise",
    needs_epsilon=True,
    accounted=False,
    trusts_server=False,
    shares_noise=False,
    clips_units=False,
    isolates_rows=False,
    resends_replies=True,
    repeats_sums=False,
    noisy_scores=False,
    approves_automatically=False,
    releases=lambda spec, size: None,
    honest_sites=lambda privacy, cohort: 1,
    site_round=_site_round,
    site_sum=None,
    guarantee=lambda privacy, unit, dial, account: Guarantee(
        mechanism="weight-noise", unit=unit, statement=f"no formal guarantee (weight noise at dial {dial:g})"
    ),
    explain=lambda guarantee: unprotected(_WARNING, "The noise proves nothing."),
    meaning=lambda guarantee, unit: "",
    at_several_sites=lambda schedules, floor: None,
)
