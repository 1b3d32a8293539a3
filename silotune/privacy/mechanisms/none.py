"""Training with no privacy."""

from silotune.privacy.mechanisms.base import Mechanism, SiteRound, Tensors
from silotune.privacy.mechanisms.wording import unprotected
from silotune.schema.run import Guarantee


def _site_round(site: SiteRound) -> tuple[int, Tensors]:
    plan = site.plain_plan()
    update = site.train(plan)
    # Only now, so that a round that was interrupted, and sent nothing, can be trained again.
    site.record_unbounded()
    return plan.steps, site.on_wire(update)


MECHANISM = Mechanism(
    name="none",
    needs_epsilon=False,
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
    guarantee=lambda privacy, unit, epsilon, account: Guarantee(mechanism="none", unit=unit, statement="no privacy"),
    explain=lambda guarantee: unprotected("This run was trained without privacy."),
    meaning=lambda guarantee, unit: "",
    at_several_sites=lambda schedules, floor: None,
)
