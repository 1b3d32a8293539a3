"""DP-SGD at the site. Each site adds all the noise that it needs, so it need trust no one."""

import math

import torch

from silotune.privacy.mechanisms.base import RELEASE, Explanation, Mechanism, Releases, SiteRound, SumRound, Tensors
from silotune.privacy.mechanisms.wording import BOUND, EACH_UNIT, EVERYONE, plain_odds, proved
from silotune.privacy.statement import taking_part

_EXPLANATION = Explanation(
    protected=EACH_UNIT,
    from_whom=EVERYONE,
    method=f"Each site added noise to all that it sent (DP-SGD). With or without any one unit, {BOUND}",
    trust="Each site added its own noise, so the server need not be trusted with it. The caveats say what remains.",
    trusted_at_site="No one outside this site has to be trusted: the noise is added here, before anything leaves.",
    warning="",
    several_sites="For someone with records at several sites, those sites' epsilons add up, and so do their deltas.",
)


def _site_round(site: SiteRound) -> tuple[int, Tensors] | None:
    if site.spec.stages:
        return _site_sum(site)
    plan = site.charge()
    return (plan.steps, site.on_wire(site.train(plan))) if plan else None


def _site_sum(site: SumRound) -> tuple[int, Tensors]:
    plan, own = site.charge(), site.trained_here()
    release = plan.on_grid(site.clipped_total(plan)) * own if plan else torch.zeros(len(own))
    return int(plan is not None), {RELEASE: release.float().numpy()}


MECHANISM = Mechanism(
    name="dp-sgd",
    needs_epsilon=True,
    accounted=True,
    trusts_server=False,
    shares_noise=False,
    clips_units=True,
    isolates_rows=True,
    resends_replies=True,
    # The sums over two cohorts can be subtracted, which shows no more than this site's already private update.
    repeats_sums=True,
    noisy_scores=True,
    approves_automatically=True,
    releases=lambda spec, size: Releases(spec.batch_size(size) / size, spec.training.local_steps),
    honest_sites=lambda privacy, cohort: 1,
    site_round=_site_round,
    site_sum=_site_sum,
    guarantee=lambda privacy, unit, epsilon, account: proved(privacy, unit, account, f"for each {unit}"),
    explain=lambda guarantee: _EXPLANATION,
    meaning=lambda guarantee, unit: plain_odds(guarantee, taking_part(unit)),
    at_several_sites=lambda schedules, floor: (
        math.fsum(s.epsilon for s in schedules),
        len(schedules) * schedules[0].delta,
    ),
)
