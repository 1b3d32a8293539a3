"""Which strategies and mechanisms go together. Each refusal gives its reason."""

from silotune.schema.settings import FROZEN_A, Feedback, PowerDP, Privacy, Scales, Strategy
from silotune.schema.spec import Recipe
from silotune.schema.staging import TURNS_A


def conflict(strategy: Strategy, recipe: Recipe, feedback: Feedback | None) -> str | None:
    """Why this would be unsound or meaningless, if it would."""
    privacy, scales = recipe.privacy, recipe.privacy.scales
    if strategy == "fedavg" and (feedback or scales != Scales(head=scales.head)):
        return '`fedavg` has no feedback, and no noise scales for its adapters. Use strategy = "domain-dp-fedavg".'
    if strategy in (*FROZEN_A, "fedpower") and (mode := recipe.training.mode) != "lora":
        return f'`{strategy}` is a way to average adapters, and mode = "{mode}" trains none. Set mode = "lora".'
    if strategy in FROZEN_A and scales.a != 1:
        return f"under `{strategy}` the sites do not train A, so it has no noise. Remove `privacy.scales.a`."
    if recipe.stages and recipe.stages.fit_a and (reason := _fitted_a_conflict(strategy, recipe)):
        return f"{reason} Remove `stages.fit_a`."
    if strategy in TURNS_A and recipe.server.optimizer == "adam":
        return (
            f"`{strategy}` turns the factors to a new basis in every round, where Adam's moments would mean nothing. "
            "Remove `server.optimizer`."
        )
    if recipe.server.secure_sum and privacy.mechanism == "powerdp":
        return "under `powerdp` the server clips each site's update, so it must see them. Remove `server.secure_sum`."
    if recipe.server.secure_sum and strategy == "fedpower" and not recipe.stages:
        return (
            "`fedpower` multiplies each site's own factors, which their sum does not give. Remove `server.secure_sum`, "
            "or use `ffa-lora` or `fedsvd`."
        )
    if recipe.server.secure_sum and recipe.server.wire_dtype != "float32":
        return "a secure sum sends 64-bit integers, whatever `server.wire_dtype` says. Remove one of the two."
    if privacy.mechanism == "powerdp":
        return _powerdp_conflict(strategy, recipe, feedback)
    if privacy.mechanism != "none" and privacy.powerdp != PowerDP():
        return f'[privacy.powerdp] does nothing under {privacy.mechanism}. Set mechanism = "powerdp", or remove it.'
    return None


def _fitted_a_conflict(strategy: Strategy, recipe: Recipe) -> str | None:
    if not recipe.traits.generates:
        return f"A is fitted only for generation, and the task is {recipe.task}."
    if recipe.has_own_optimizer("adapters"):
        return "with a fitted A the steps follow from the noise, but the job sets its own optimizer under [training]."
    if strategy in TURNS_A:
        return f"`{strategy}` gives A a new basis in every round, which would undo its fit."
    if recipe.privacy.scales.a != 1:
        return "a fitted A is not trained, but the job gives it noise with `privacy.scales.a`."
    return None


def _powerdp_conflict(strategy: Strategy, recipe: Recipe, feedback: Feedback | None) -> str | None:
    scales, settings = recipe.privacy.scales, recipe.privacy.powerdp
    if strategy != "fedpower":
        return f'under `powerdp` the sites add no noise, and `{strategy}` adds none either. Set strategy = "fedpower".'
    if recipe.privacy.clip_norm != Privacy().clip_norm:
        return "`privacy.clip_norm` is DP-SGD's, and does nothing under `powerdp`. Set `privacy.powerdp.clip_norm`."
    if feedback:
        return "[feedback] lowers the noise at the sites, and under `powerdp` they add none. Remove it."
    if (scales.a, scales.b) != (1, 1):
        return "`powerdp` clips the product of A and B, not each. Remove `privacy.scales.a` and `privacy.scales.b`."
    if recipe.server.fraction < 1:
        return "under `powerdp`, fewer sites in a round only means more noise. Remove `server.fraction`."
    if settings.level == "site" and settings.sample_rate is not None:
        return 'sampling units does not hide a whole site. Remove `privacy.powerdp.sample_rate`, or set level = "unit".'
    if settings.noise != "output" and settings.factor_norm is not None:
        return 'only noise = "output" clips the factors. Remove `privacy.powerdp.factor_norm`.'
    if settings.noise in ("input", "output") and settings.iterations != 1:
        return f'noise = "{settings.noise}" is one release, with no iterations. Remove `privacy.powerdp.iterations`.'
    return None
