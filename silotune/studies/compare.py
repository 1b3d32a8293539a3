"""A comparison from its job file to its tables. Started again, it goes on where it stopped."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.files import csv_text, load_toml, save_json
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.statement import shared_lines
from silotune.report import comparison_report
from silotune.schema.job import Job
from silotune.schema.spec import Recipe
from silotune.schema.study import MEAN, Comparison, Estimate
from silotune.server_app.folder import LOCK, held
from silotune.server_app.setup import prepare
from silotune.server_app.simulation import is_simulated
from silotune.server_app.summary import today, versions
from silotune.studies.arms import plan_arms
from silotune.studies.evaluation import left_out
from silotune.studies.statistics import tabulate
from silotune.studies.trials import Outcome, Trials
from silotune.training.cache import sharing_frozen_layers

JSON, CSV, REPORT = "comparison.json", "comparison.csv", "report.html"
_MARK = ".comparison"


def run_comparison(load: Callable[[Sequence[str]], Job], folder: Path) -> Comparison:
    """`load` reads the job file with further overrides. Every arm is checked before the first is trained."""
    load = _as_it_began(load, folder)
    job = load(())
    if not is_simulated(job):
        raise InputError("A comparison needs every site's files on this machine. Give each site a `train` file.")
    if job.pooled or job.only_site:
        raise InputError("A comparison makes its own pooled and single-site arms. Remove `pooled` and `only_site`.")
    mark = folder / _MARK
    if folder.exists() and not mark.exists() and (folder.is_file() or {*folder.iterdir()} - {folder / LOCK}):
        raise InputError(f"{folder} is neither empty nor a comparison. Choose another --out.")
    asked, setup = job.compare, prepare(job)
    metric = asked.metric or job.traits.metrics[0]
    plans, notes = plan_arms(setup, load)
    arms = []
    for plan in plans:
        try:
            arms.append(Trials(plan, folder, metric, asked.target))
        except InputError as error:
            raise InputError(f"The arm '{plan.name}': {error}") from None

    outcomes: dict[str, list[Outcome]] = {plan.name: [] for plan in plans}
    with held(folder), sharing_frozen_layers():
        mark.touch()
        audits = {}
        for number in range(asked.seeds):
            for trials in arms:
                if number == 0 or trials.arm.kind != "untrained":
                    outcomes[trials.arm.name].append(trials.outcome(number, asked.seeds))
                if number == 0 and asked.audit and trials.arm.kind in ("federated", "pooled"):
                    audits[trials.arm.name] = trials.audit()
        comparison = Comparison(
            model=job.model,
            task=job.task,
            metric=metric,
            target=asked.target,
            seeds=asked.seeds,
            arms=tabulate(plans, outcomes, metric, asked.target),
            scorers={key: model for trials in arms for key, model in trials.scorers.items()},
            audits=audits,
            notes=notes + left_out(setup.simulation) + shared_lines(setup.shared_records),
            versions=versions(),
            date=today(),
            claims=job.claims,
        )
        summary, history = outcomes["job"][0].runs[0] if "job" in outcomes else (None, [])
        save_json(folder / JSON, comparison)
        # Without the mark, Excel reads names in a local code page.
        write_atomically(folder / CSV, csv_text(_rows(comparison)).encode("utf-8-sig"))
        write_atomically(folder / REPORT, comparison_report(comparison, summary, history).encode())
    return comparison


def _as_it_began(load: Callable[[Sequence[str]], Job], folder: Path) -> Callable[[Sequence[str]], Job]:
    """A comparison that began with local steps goes on with them, though its job would now default to stages."""
    begun = [load_toml(file, Job) for file in folder.glob("arms/*/seed-1/*/job.toml")]
    private = [job for job in begun if mechanism_of(job).clips_units]
    if not private or any(job.stages for job in private):
        return load

    def with_local_steps(overrides: Sequence[str]) -> Job:
        job = load(overrides)
        return load([f"rounds={Recipe.model_fields['rounds'].default}", *overrides]) if job.stages else job

    return with_local_steps


def _rows(comparison: Comparison) -> Iterator[list[Any]]:
    def cells(estimate: Estimate | None) -> list[float | None]:
        values = (estimate.value, estimate.low, estimate.high) if estimate else (None,) * 3
        return [value and round(value, 6) for value in values]

    yield [
        *("format", "arm", "site", "metric", "label", "value", "low", "high", "runs"),
        *("job_minus_arm", "job_minus_arm_low", "job_minus_arm_high", "job_is", "gain_kept", "spread"),
        *("rounds_to_target", "bytes_to_target", "guarantee"),
    ]
    for name, arm in comparison.arms.items():
        overall: dict[str, list[Any]] = {
            metric: [kept.value if (kept := arm.gain_kept.get(metric)) else None, spread.spread, None, None]
            for metric, spread in arm.fairness.items()
        }
        if arm.to_target and comparison.metric in overall:
            overall[comparison.metric][2:] = arm.to_target.rounds, arm.to_target.bytes
        for site, figures in arm.figures.items():
            for key, figure in figures.items():
                metric, _, label = key.partition("/")
                yield [
                    *(comparison.format, name, site, metric, label, *cells(figure), len(figure.seeds)),
                    *(*cells(figure.job_minus_this), figure.job_is),
                    *(overall.get(key, [None] * 4) if site == MEAN else [None] * 4),
                    arm.guarantees.get(site),
                ]
