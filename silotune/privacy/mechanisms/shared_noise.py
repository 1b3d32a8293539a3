"""Shared noise: each site adds a share of the noise, and a secure sum shows the server only the total.

The server is not trusted. A site assumes that no more than `dishonest_sites` of the sites whose keys it has pinned
ever collude with it. Of any cohort, the rest are then honest. Each of them adds noise of variance 1 to every
coordinate, and their masks cancel only if they agree on the whole label. So the server learns the honest sites' sum or
nothing, and that sum is one Gaussian release at the planned multiplier. docs/shared-noise.md has the whole argument.
"""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import brentq

from silotune.privacy import exact
from silotune.privacy.mechanisms.base import RELEASE, Explanation, Mechanism, Releases, SumRound, Tensors
from silotune.privacy.mechanisms.wording import BOUND, EACH_UNIT, EVERYONE, plain_odds, proved
from silotune.privacy.plan import noise_alone
from silotune.privacy.schedule import Schedule
from silotune.privacy.statement import best_guess, condition, rounded_up, shown, taking_part
from silotune.schema.messages import Account, Event
from silotune.schema.run import Guarantee
from silotune.schema.settings import Privacy


def _honest_sites(privacy: Privacy, cohort: int) -> int:
    """The server picks the cohort, so every dishonest site may be in it. A site can always count on itself."""
    assert privacy.dishonest_sites is not None
    return max(1, cohort - privacy.dishonest_sites)


def _site_sum(site: SumRound) -> tuple[int, Tensors]:
    """Only rounding follows the noise. A site whose budget is spent still owes the others its share."""
    plan = site.charge()
    release = plan.on_grid(site.clipped_total(plan)) if plan else noise_alone(len(site.trained_here()))
    return int(plan is not None), {RELEASE: release.to(torch.int64).numpy()}


def _guarantee(privacy: Privacy, unit: str, epsilon: float | None, account: Account | None) -> Guarantee:
    assert account is not None
    assert privacy.dishonest_sites is not None
    weaker = account.epsilon_if_all_collude
    covered = f"for each {unit}, if {condition(privacy.dishonest_sites)}"
    if weaker:
        covered += f"; epsilon {shown(weaker)} if all collude"
    both = {"dishonest_sites": privacy.dishonest_sites, "epsilon_if_all_collude": weaker}
    return proved(privacy, unit, account, covered).model_copy(update=both)


def _explain(guarantee: Guarantee) -> Explanation:
    assert guarantee.dishonest_sites is not None
    holds = condition(guarantee.dishonest_sites)
    trust = (
        f"The first epsilon holds if {holds}, and the site's own roster key stays secret for as long as anyone keeps "
        "its messages. A site is dishonest if it helps the server, skips its noise, has its key stolen, or is rolled "
        "back to an earlier state. The second, larger epsilon needs none of this: it holds even if all the others "
        "collude with the server. The server itself need not be trusted for either."
    )
    return Explanation(
        protected=EACH_UNIT,
        from_whom=f"{EVERYONE} {trust}",
        method=(
            "Each site added a share of the noise, and the server saw only the sum over the sites. With or without any "
            f"one unit, {BOUND}"
        ),
        trust=trust,
        trusted_at_site=f"The other sites in the roster must be trusted to add their shares of the noise. {trust}",
        warning="",
        several_sites=(
            "Someone with records at several sites is hidden by one noise, so their epsilon is more than the sum of "
            "those sites' epsilons, and the deltas add up. With full batches, two sites at epsilon 2 give 4.23."
        ),
    )


def _meaning(guarantee: Guarantee, unit: str) -> str:
    assert guarantee.dishonest_sites is not None
    assert guarantee.delta is not None
    said = plain_odds(guarantee, taking_part(unit), f"if {condition(guarantee.dishonest_sites)}, someone")
    if (weaker := guarantee.epsilon_if_all_collude) is None:
        return said
    return f"{said.removesuffix('.')}; if all the others collude, it is {best_guess(weaker, guarantee.delta)}."


def _as_a_group(schedules: Sequence[Schedule], noise_floor: float) -> tuple[float, float] | None:
    """One noise hides all the sites, so the units' shifts add, where for separate noises their squares would."""
    delta = len(schedules) * schedules[0].delta
    each = [list(schedule.at_most(noise_floor).values()) for schedule in schedules]
    if delta >= 1:
        return None
    if all(event.sample_rate == 1 for events in each for event in events):
        shift = math.fsum(exact.precision(events) ** 0.5 for events in each)
        bound = exact.epsilon_of([Event(sample_rate=1.0, noise_multiplier=1 / shift, steps=1)], delta)
        return rounded_up(bound), delta
    deltas, total = [exact.delta_of(events) for events in each], math.fsum(one.epsilon for one in schedules)

    def excess(factor: float) -> float:
        """Add the person at one site after another, each at `factor` times its epsilon."""
        found, before = 0.0, 0.0
        for schedule, delta_at in zip(schedules, deltas, strict=True):
            found += math.exp(min(before, 100)) * delta_at(factor * schedule.epsilon)
            before += factor * schedule.epsilon
        return found - delta

    enough = next((factor for factor in (1.25, 1.5, 2.0, 3.0, 4.0) if excess(factor) <= 0), None)
    if enough is None or delta < exact.LEAST_DELTA or excess(0.0) <= 0:
        return None
    factor = brentq(excess, 0.0, enough, xtol=1e-4) + 2e-4
    return rounded_up(total * (factor if excess(factor) <= 0 else enough)), delta


MECHANISM = Mechanism(
    name="shared-noise",
    needs_epsilon=True,
    accounted=True,
    trusts_server=False,
    shares_noise=True,
    clips_units=True,
    isolates_rows=True,
    resends_replies=True,
    # Every attempt has a fresh sample, fresh noise and its own charge.
    repeats_sums=True,
    noisy_scores=True,
    approves_automatically=False,
    releases=lambda spec, size: Releases(spec.batch_size(size) / size, 1),
    honest_sites=_honest_sites,
    site_round=_site_sum,
    site_sum=_site_sum,
    guarantee=_guarantee,
    explain=_explain,
    meaning=_meaning,
    at_several_sites=_as_a_group,
)
