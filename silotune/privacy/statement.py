"""Figures of a guarantee, as they are shown."""

import math
from collections.abc import Mapping, Sequence

from silotune.privacy.server_plan import ServerPlan
from silotune.schema.messages import Event
from silotune.schema.run import ServerNoise, SharedRecords, StagePlan
from silotune.schema.settings import Stage

_LISTED = 6
_PEOPLE = ("patient", "person", "participant")
_STAGES = {
    "centre": "the mean of the features",
    "head": "the head",
    "adapters": "the adapters",
    "calibration": "calibration",
}


def server_noise(plan: ServerPlan, weights: int, events: Sequence[Event] = ()) -> ServerNoise:
    return ServerNoise(
        settings=plan.settings,
        sites=plan.sites,
        noise_multiplier=plan.noise_multiplier,
        sensitivities=plan.sensitivities,
        deviations=plan.deviations,
        signal_norm=plan.signal_norm,
        noise_norm=plan.deviations[0] * math.sqrt(weights),
        events=list(events),
    )


def stages_in_words(stages: Mapping[Stage, StagePlan]) -> str:
    parts, done = [], 0
    for stage, plan in stages.items():
        rounds = f"round {done + 1}" if plan.rounds == 1 else f"rounds {done + 1} to {done + plan.rounds}"
        parts.append(f"{plan.budget_share:.0%} on {_STAGES[stage]} in {rounds}")
        done += plan.rounds
    return f"Training spends its budget in stages: {'; '.join(parts)}."


def condition(dishonest_sites: int) -> str:
    others = "1 other site is" if dishonest_sites == 1 else f"{dishonest_sites} other sites are"
    return f"at most {others} dishonest"


def shared_lines(shared: list[SharedRecords]) -> list[str]:
    lines = []
    for group in sorted(shared, key=lambda group: (-(group.epsilon or math.inf), -group.count))[:_LISTED]:
        line = f"{group.count:,} of the training records {'is' if group.count == 1 else 'are'} at "
        line += f"{', '.join(group.sites[:-1])} and {group.sites[-1]}"
        if group.epsilon and group.delta:
            line += f": with one unit at each, their epsilon is {shown(group.epsilon)} and delta {shown(group.delta)}"
            line += f", if these are honest and {condition(group.dishonest_sites)}" if group.dishonest_sites else ""
        else:
            line += ", and no useful guarantee holds for them"
        lines.append(f"{line}.")
    if len(shared) > _LISTED:
        lines.append(f"{len(shared) - _LISTED} more sets of sites share records; summary.json lists them.")
    return lines


def shown(bound: float) -> str:
    """Short where that is exact. A bound is never rounded down."""
    return f"{bound:g}" if float(f"{bound:g}") >= bound * (1 - 1e-15) else repr(bound)


def rounded_up(epsilon: float) -> float:
    """A computed bound, made short enough to show."""
    scale = 100 if epsilon >= 1 else 1000
    return math.ceil(scale * epsilon) / scale


def best_guess(epsilon: float, delta: float) -> str:
    """How often, at most, anyone can tell which of two equally likely neighbouring data sets was used.

    Their two kinds of error satisfy `a + e^epsilon * b >= 1 - delta` either way round, so on average they are wrong at
    least `(1 - delta) / (1 + e^epsilon)` of the time. The count is rounded up.
    """
    wrong = (1 - delta) / (1 + math.exp(min(epsilon, 100)))
    for of in (100, 1000, 10_000):
        if misses := math.floor(wrong * of):
            return f"at most {of - misses:,} times in {of:,}"
    return "almost every time"


def odds(epsilon: float, delta: float, question: str, who: str) -> str:
    """What a guarantee means, in one sentence."""
    guess = best_guess(epsilon, delta)
    verb = "guesses" if guess.startswith("at most") else "could guess"
    return f"{who} who knows everything else, and has even odds on {question}, {verb} right {guess}."


def taking_part(unit: str) -> str:
    """`unit` is what is protected, or the column that names it."""
    if unit == "row":
        return "whether one row was used"
    return f"whether a {unit} took part" if unit in _PEOPLE else f"whether the rows of one {unit} were used"


def why_this_share(epsilon: float, share: float, lifetime: float) -> str:
    summed = epsilon / lifetime
    if share >= summed:
        return "The share follows from the noise of each step, and is not the job's epsilon over the lifetime's."
    return (
        f"Epsilon {shown(epsilon)} takes {share:.1%} of a lifetime of {shown(lifetime)}, and not {summed:.1%}, because "
        "each job's noise is drawn afresh, so what the jobs reveal builds up more slowly than their epsilons add. The "
        "cost grows roughly with the square of epsilon: half the epsilon costs little over a quarter as much."
    )
