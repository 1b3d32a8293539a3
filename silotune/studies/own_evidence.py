"""Did joining pay off? A site's own comparison, on its held-out file. Nothing is charged, since nothing is sent."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from silotune.errors import InputError
from silotune.eval.evaluator import Evaluator
from silotune.eval.scorers import load_scorers
from silotune.eval.scores import resample, score
from silotune.io.atomic import write_atomically
from silotune.io.files import apply_overrides, describe, save_json
from silotune.privacy.plain import PlainPlan
from silotune.progress import watcher
from silotune.schema.run import AdapterInfo
from silotune.schema.settings import Privacy
from silotune.schema.spec import Recipe
from silotune.schema.staging import without_stages
from silotune.schema.study import OwnArm, OwnComparison
from silotune.studies.audits.subject import Subject
from silotune.studies.statistics import estimate, verdict
from silotune.tasks import head_task
from silotune.training.adapter import load_calibration, load_info, save_adapter
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.cache import DiskCache, new_cache
from silotune.training.hardware import choose_device
from silotune.training.learner import Learner, group_units
from silotune.training.streaming import check_streaming
from silotune.training.trainer import train
from silotune.training.weights import initial_weights

RESULT = "comparison.json"

_TUNING_ROUNDS, _TUNING_RATE = 0.25, 0.3
_CARD = (
    "# Trained at this site without privacy\n\nIt carries **no guarantee**, and is as sensitive as the records "
    "themselves. Keep it with them.\n"
)


def own_recipe(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    """The job's settings for training here. None may change the adapter's shape."""
    recipe = recipe.recipe()
    document = recipe.model_dump(exclude_none=True)
    if recipe.stages:
        without_stages(document)
        document["privacy"]["mechanism"] = "none"
    try:
        changed = Recipe.model_validate(apply_overrides(document, overrides))
    except ValidationError as error:
        raise InputError(describe(error)) from None
    if Architecture.of(changed) != Architecture.of(recipe) or changed.labels != recipe.labels:
        raise InputError("The model, labels and [lora] are the received adapter's. Set only how it is trained.")
    return changed


def compare_here(subject: Subject, recipe: Recipe, folder: Path) -> OwnComparison:
    """`recipe` is for the two models that are trained here, which are saved in `folder`."""
    (holder,), architecture, compute = subject.holders, subject.architecture, subject.compute
    if holder.dataset.test is None:
        raise InputError(f"The data set '{recipe.dataset}' has no held-out file. Set its `test` in the site file.")
    federated, (trained, held_out) = subject.weights, subject.examples(holder)
    if not trained or not held_out:
        raise InputError(f"The data set '{recipe.dataset}' has no usable rows. `silotune site check` says why.")
    units, backbone, cache = group_units(trained), load_backbone(architecture, compute), new_cache(compute)
    if isinstance(cache, DiskCache):
        check_streaming(recipe, architecture, compute)
        rows = [window for example in (*trained, *held_out) for window in example.windows]
        cache.reserve(holder.name, sum(backbone.frozen.stored_bytes(len(row.ids)) for row in rows), folder)
        backbone.frozen.fill(rows, False, cache)
    scorers = load_scorers(recipe.evaluation, True, subject.scorer_paths, choose_device(compute))
    plain = Privacy(mechanism="none", max_rows_per_unit=recipe.privacy.max_rows_per_unit)
    alone = recipe.model_copy(update={"privacy": plain})
    rates = {key: getattr(alone.training, key) * _TUNING_RATE for key in ("learning_rate", "head_learning_rate")}
    rounds = max(1, round(_TUNING_ROUNDS * alone.rounds))
    gentle = {"rounds": rounds, "training": alone.training.model_copy(update=rates)}

    def fit(name: str, weights: Weights, how: Recipe, trains_a: bool = True) -> Weights:
        watcher().comparing(f"Training '{name}'")
        learner, steps = Learner(backbone, how, cache, trains_a=trains_a), how.training.local_steps
        batch = min(len(units), how.batch_size(holder.dataset.size))
        for number in range(1, how.rounds + 1):
            plan = PlainPlan(batch, steps, (how.seed,), (number - 1) * steps, plain.max_rows_per_unit)
            change = train(learner, weights, units, plan, number, subject.labels(holder))
            weights = {key: value + change.get(key, 0) for key, value in weights.items()}
        (folder / name).mkdir(exist_ok=True)
        info = AdapterInfo(recipe=how, columns=load_info(subject.adapter).columns)
        save_adapter(folder / name, info, weights, architecture.source)
        write_atomically(folder / name / "README.md", _CARD.encode())
        return weights

    start = initial_weights(architecture, recipe.seed)
    arms = {"base": start, "local": fit("local", start, alone), "federated": federated}
    # A fitted A is so small in some layers that one step of Adam would undo it.
    fitted = subject.recipe.stages is not None and subject.recipe.stages.fit_a
    arms["tuned"] = fit("tuned", federated, alone.model_copy(update=gentle), trains_a=not fitted)
    watcher().comparing("Scoring")
    scoring, calibration = Learner(backbone, alone, cache), load_calibration(subject.adapter)
    raw = Evaluator(scoring, scorers)
    joint = Evaluator(scoring, scorers, None, calibration.without_thresholds()) if calibration else raw
    measures = {name: (joint if name == "federated" else raw).measure(arms[name], held_out) for name in arms}
    at_threshold = None
    if calibration and calibration.thresholds:
        at_threshold = score(Evaluator(scoring, scorers, None, calibration).measure(federated, held_out), holder.name)
    if not recipe.traits.generates and not recipe.label_words:
        measures["base"] = head_task(recipe).baseline(measures["base"])
    metric = recipe.traits.metrics[0]
    samples = {name: resample(each, holder.name)[metric] for name, each in measures.items()}
    found = {}
    for name, each in measures.items():
        lead = None if name == "federated" else estimate(samples["federated"] - samples[name])
        found[name] = OwnArm(
            metrics=score(each, holder.name),
            federated_minus_this=lead,
            federated_is=verdict(lead, metric) if lead else None,
        )
    result = OwnComparison(
        site=holder.name, metric=metric, arms=found, scorers=recipe.evaluation.scorers(), at_threshold=at_threshold
    )
    save_json(folder / RESULT, result)
    return result
