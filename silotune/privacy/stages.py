"""How a job in stages divides its rounds and its budget. It depends on public values alone."""

from silotune.errors import RefusalError
from silotune.schema.messages import Request
from silotune.schema.run import StagePlan
from silotune.schema.settings import Stage
from silotune.schema.spec import JobSpec, Recipe

_CENTRE_SHARE = 0.05
_ADAPTER_SHARES = (0.0, 0.25, 0.5)


def adapter_shares(recipe: Recipe) -> tuple[float, ...]:
    """The shares of the budget that the server may give to the adapters, least first. A site approves them all."""
    assert recipe.stages is not None
    if recipe.traits.generates:
        return (1.0,)
    if recipe.stages.adapter_share is not None:
        return (recipe.stages.adapter_share,)
    return (0.0,) if recipe.training.mode == "head" or recipe.rounds < 3 else _ADAPTER_SHARES


def stage_plans(recipe: JobSpec, adapter_share: float | None) -> dict[Stage, StagePlan]:
    """In the order in which they run. Until the server has chosen a share, the least stands in for it."""
    if recipe.statistics:
        return {"statistics": StagePlan(rounds=1, budget_share=1.0)}
    allowed = adapter_shares(recipe)
    share = allowed[0] if adapter_share is None else adapter_share
    if share not in allowed:
        raise RefusalError("stages", f"The adapters' share of the budget must be one of {list(allowed)}. Choose one.")
    if share == 1:
        return {"adapters": StagePlan(rounds=recipe.rounds, budget_share=1.0)}
    calibration = recipe.stages.calibration_share if recipe.stages else 0.0
    rounds, rest = recipe.rounds - bool(calibration), 1 - calibration
    centre = min(1, rounds - 1)
    adapters, first = (rounds - centre + bool(calibration)) // 2 if share else 0, centre * _CENTRE_SHARE
    plans: dict[Stage, StagePlan] = {
        "centre": StagePlan(rounds=centre, budget_share=rest * first),
        "head": StagePlan(rounds=rounds - centre - adapters, budget_share=rest * (1 - share - first)),
        "adapters": StagePlan(rounds=adapters, budget_share=rest * share),
        "calibration": StagePlan(rounds=int(bool(calibration)), budget_share=calibration),
    }
    return {stage: plan for stage, plan in plans.items() if plan.rounds}


def stage_at(plans: dict[Stage, StagePlan], round_: int) -> tuple[Stage, int]:
    """The stage of a round, and how many of its rounds came before. Rounds count from 1."""
    done = round_ - 1
    for stage, plan in plans.items():
        if done < plan.rounds:
            return stage, done
        done -= plan.rounds
    raise RefusalError("round", f"The job has no round {round_}. Ask for one that it has.")


def stage_of(request: Request) -> Stage | None:
    """Of a request to train. None in a job that has no stages."""
    spec = request.spec
    return stage_at(stage_plans(spec, request.adapter_share), request.round)[0] if spec.stages else None
