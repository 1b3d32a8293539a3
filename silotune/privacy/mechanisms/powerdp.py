"""PowerDP: the site trains on a sample without noise, and a TRUSTED server adds it, as `privacy.server_plan` says."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from silotune.io.logs import trace
from silotune.privacy.mechanisms.base import Explanation, Mechanism, Releases, SiteRound, Tensors
from silotune.privacy.mechanisms.wording import BOUND, EACH_UNIT, plain_odds, proved
from silotune.privacy.schedule import Schedule
from silotune.privacy.statement import taking_part
from silotune.schema.messages import Account
from silotune.schema.run import Guarantee
from silotune.schema.settings import Privacy

log = logging.getLogger(__name__)

_WHOLE_SITE = "whole site"
_ALL_DATA = "All of one site's training data at once, and so each of its patients. Not that it took part."
_TRUST = (
    "The server must be trusted, and so must whoever runs it or can read its memory or its stored messages. It saw "
    "every site's update without noise, and no site can check that it then added any."
)


def _site_round(site: SiteRound) -> tuple[int, Tensors] | None:
    """A round is one release, for which the site does the sampling and the server the rest."""
    paid = site.charge()
    if paid is None:
        return None
    plan = site.plain_plan()
    try:
        # A cached row was rounded along with the rest of an earlier sample, and a round may depend only on its own.
        update = site.on_wire(site.train(plan, sampled_by=paid, cached=site.spec.privacy.powerdp.level == "site"))
        if not all(np.isfinite(value).all() for value in update.values()):
            log.error("The update is not finite, and counts as zero. The job's learning rates may be too high.")
            update = site.on_wire(None)
    except Exception as error:
        # The server would drop the site and name it, which is a release with no noise.
        log.error("The round failed, and its update counts as zero: %s", trace(error))
        update = site.on_wire(None)
    return plan.steps, update


def _guarantee(privacy: Privacy, unit: str, epsilon: float | None, account: Account | None) -> Guarantee:
    if privacy.powerdp.level == "site":
        return proved(privacy, _WHOLE_SITE, account, "for the whole site, if the server is trusted")
    return proved(privacy, unit, account, f"for each {unit}, if the server is trusted")


def _explain(guarantee: Guarantee) -> Explanation:
    whole = guarantee.unit == _WHOLE_SITE
    change = "Whatever one site's data holds" if whole else "With or without any one unit"
    return Explanation(
        protected=_ALL_DATA if whole else EACH_UNIT,
        from_whom="The other sites, and anyone who gets the adapter, whatever else they know. Not from the server.",
        method=f"The server clipped each site's update, and added noise (PowerDP). {change}, {BOUND}",
        trust=_TRUST,
        trusted_at_site="THE SERVER, and whoever can read it. It gets this site's update with no noise.",
        warning=_TRUST,
        several_sites=(
            "For someone with records at several sites, those sites' epsilons add up, and delta grows about e^epsilon "
            "times with each site."
        ),
    )


def _meaning(guarantee: Guarantee, unit: str) -> str:
    question = "which of two sets of records the site used" if guarantee.unit == _WHOLE_SITE else taking_part(unit)
    return plain_odds(guarantee, question, "if the server is honest, anyone else")


def _as_a_group(schedules: Sequence[Schedule], noise_floor: float) -> tuple[float, float]:
    """One noise hides all the sites, so this is a group and not a composition."""
    epsilons = [schedule.epsilon for schedule in schedules]
    delta = schedules[0].delta * math.fsum(math.exp(min(at * max(epsilons), 100)) for at in range(len(epsilons)))
    return math.fsum(epsilons), float(f"{delta * 1.01:.3g}")


MECHANISM = Mechanism(
    name="powerdp",
    needs_epsilon=True,
    accounted=True,
    trusts_server=True,
    shares_noise=False,
    clips_units=False,
    isolates_rows=False,
    # Two rounds' releases of one sample would cost more than was charged.
    resends_replies=False,
    repeats_sums=False,
    noisy_scores=False,
    approves_automatically=False,
    releases=lambda spec, size: Releases(spec.privacy.powerdp.rate, 1),
    honest_sites=lambda privacy, cohort: 1,
    site_round=_site_round,
    site_sum=None,
    guarantee=_guarantee,
    explain=_explain,
    meaning=_meaning,
    at_several_sites=_as_a_group,
)
