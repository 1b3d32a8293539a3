"""DP-SGD at the site. Each site adds all the noise that it needs, so it trusts nobody."""

import math

from silotune.privacy.mechanisms.base import Explanation, Mechanism, Releases, SiteRound, Tensors
from silotune.privacy.mechanisms.wording import BOUND, EACH_UNIT, proved

_EXPLANATION = Explanation(
    protected=EACH_UNIT,
    from_whom=(
        "The server and whoever runs it, the other sites, and anyone who gets the adapter, whatever else they know."
    ),
    method=f"Each site added noise to its own training (DP-SGD). With or without any one unit, {BOUND}",
    trust="Each site added its own noise, so the server need not be trusted with it. The caveats say what remains.",
    trusted_at_site="Nobody: the noise is added here.",
    warning="",
    several_sites="For someone with records at several sites, those sites' epsilons add up, and so do their deltas.",
)


def _site_round(site: SiteRound) -> tuple[int, Tensors] | None:
    plan = site.charge()
    return (plan.steps, site.on_wire(site.train(plan))) if plan else None


MECHANISM = Mechanism(
    name="dp-sgd",
    needs_epsilon=True,
    accounted=True,
    trusts_server=False,
    clips_units=True,
    isolates_rows=True,
    resends_replies=True,
    # The sums over two cohorts can be subtracted, which shows no more than this site's already private update.
    repeats_sums=True,
    noisy_scores=True,
    approves_automatically=True,
    releases=lambda spec, size: Releases(spec.batch_size(size) / size, spec.training.local_steps),
    site_round=_site_round,
    guarantee=lambda privacy, unit, epsilon, account: proved(privacy, unit, account, f"for each {unit}"),
    explain=lambda guarantee: _EXPLANATION,
    at_several_sites=lambda privacy, epsilons: (math.fsum(epsilons), len(epsilons) * privacy.delta),
)
