"""The `silotune` command. Heavy imports wait until a command needs them, so that --help is instant."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

import silotune
from silotune.cli import federation, intake, site, split
from silotune.cli.options import (
    AsJson,
    DataFile,
    DataRoot,
    JobFile,
    Model,
    Overrides,
    Resume,
    RunOut,
    RunPath,
    StatsEpsilon,
    StatsOut,
    as_overrides,
    group,
)
from silotune.errors import InputError, RunError, SilotuneError
from silotune.io.disk import writing
from silotune.io.memory import needing_memory

# The typer that Flower pins escapes its plain help for rich, which is slow and prints backslashes. It also loses the
# help of arguments, so each command's docstring describes them.
typer.core.HAS_RICH = False

_MISSES_SOME = (
    "A model misses some entities, so this text is not anonymous until someone has checked it. `silotune evaluate` "
    "measures the recall, and a lower --threshold raises it."
)
_LESS_MEMORY = "Free some, or use a smaller file or model, or the settings under [compute] that save memory."

cli = group("Fine-tune one language model across hospitals, with differential privacy at each.")
cli.add_typer(intake.commands)
cli.add_typer(site.commands, name="site")
cli.add_typer(federation.commands, name="federation")
cli.add_typer(split.commands, name="split")


def _version(asked: bool) -> None:
    if asked:
        print(silotune.__version__)
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@cli.command()
def demo(
    overrides: Overrides = None,
    out: RunOut = None,
    resume: Resume = False,
    real: Annotated[
        bool,
        typer.Option(
            "--federation", help="Start a real coordinator and sites on loopback, and decide in their consoles."
        ),
    ] = False,
) -> None:
    """Train on three built-in synthetic clinics."""
    if real and resume:
        raise InputError("The demo's federation starts afresh each time. Leave out --resume.")
    if real:
        from silotune.console.demo import run_demo

        run_demo(out, overrides or ())
        return
    from silotune.cli import display, progress

    print("Three synthetic clinics train a triage model together. Every patient and note is made up.", flush=True)
    with progress.shown() as watcher:
        result = silotune.demo(overrides=overrides or (), out=out, resume=resume, watcher=watcher)
    display.show_result(result)


@cli.command()
def plan(
    job: JobFile,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show each site's noise, steps, epsilon and traffic.

    JOB is a job.toml file. Nothing is spent.
    """
    from silotune.cli import display

    result = silotune.plan(job, data_root=data_root, overrides=overrides or ())
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        display.show_plan(result)


@cli.command()
def stats(
    job: JobFile,
    epsilon: StatsEpsilon = None,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    out: StatsOut = None,
    as_json: AsJson = False,
) -> None:
    """Count labels, usable rows and lengths at simulated sites, with noise.

    JOB is a job.toml file. `silotune federation stats` asks real sites for the same counts.
    """
    from silotune.cli import display

    result = silotune.stats(job, epsilon=epsilon, data_root=data_root, overrides=overrides or (), out=out)
    display.show_stats(result, as_json=as_json)


@cli.command()
def run(
    job: JobFile, data_root: DataRoot = None, overrides: Overrides = None, out: RunOut = None, resume: Resume = False
) -> None:
    """Train a job on simulated sites.

    JOB is a job.toml file.
    """
    from silotune.cli import display, progress

    with progress.shown() as watcher:
        result = silotune.run(
            job, data_root=data_root, overrides=overrides or (), out=out, resume=resume, watcher=watcher
        )
    display.show_result(result)


@cli.command()
def predict(
    run: RunPath,
    file: DataFile = None,
    text: Annotated[
        list[str] | None, typer.Option(help="A text to predict for, instead of a file. Repeatable.")
    ] = None,
    pair: Annotated[list[str] | None, typer.Option(help="The second text, once for each --text.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of [data], such as text={note}."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new .csv or .jsonl file. Default: JSON Lines on standard output.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens that an answer may have.")] = 256,
    model: Model = None,
    device: Annotated[str, typer.Option(help="Where to compute: auto, cpu, cuda or cuda:N.")] = "auto",
    stream: Annotated[
        bool | None, typer.Option(help="Read the frozen layers from disk one at a time. Default: as the run did.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy this column, such as an id, to the output. Repeatable."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="Give a label when its probability reaches this. Default: the adapter's own threshold."
        ),
    ] = None,
    redact: Annotated[bool, typer.Option("--redact", help="Write each text with its entities replaced.")] = False,
) -> None:
    """Classify texts, find entities, estimate values or generate answers with a trained adapter.

    RUN is a run folder or an adapter folder. Each row of FILE is predicted.
    """
    from silotune.cli import predictions
    from silotune.io.files import apply_overrides
    from silotune.report.clinical import threshold_lines
    from silotune.server_app.adapters import open_adapter
    from silotune.training.adapter import load_calibration, load_info

    if bool(text) == bool(file):
        raise InputError("Give either a FILE or --text.")
    if pair and len(pair) != len(text or ()):
        raise InputError("Give one --pair for each --text.")
    predictions.check_destination(out)
    texts: list[str | tuple[str, str]] = list(zip(text or (), pair, strict=True)) if pair else list(text or ())
    columns = apply_overrides({}, overrides or ())
    if redact and not load_info(open_adapter(run)).recipe.traits.per_token:
        raise InputError('--redact needs an adapter that finds entities. Train one with task = "entities".')
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "stream": stream,
        "keep": keep or (),
        "threshold": threshold,
    }
    results = silotune.predict(run, texts, file=file, columns=columns, model=model, device=device, **options)
    predictions.write(results, out, redact=redact)
    if out and threshold is None and (calibration := load_calibration(open_adapter(run))) and calibration.thresholds:
        print(*threshold_lines(calibration))
    if redact:
        print(_MISSES_SOME, file=sys.stderr)


@cli.command()
def calibrate(
    run: RunPath,
    file: Annotated[str, typer.Argument(metavar="FILE", hidden=True)],
    out: Annotated[Path, typer.Option(help="A new folder, for the recalibrated copy.")],
    sensitivity: Annotated[
        float | None, typer.Option(help="Choose the threshold that finds this share of the true cases.")
    ] = None,
    ppv: Annotated[
        float | None,
        typer.Option(help="Choose the lowest threshold at which this share of the flagged cases are true ones."),
    ] = None,
    overrides: Overrides = None,
    model: Model = None,
) -> None:
    """Recalibrate a classifier on your own labelled file, at no charge.

    RUN is a run folder or an adapter folder. Do not report scores on FILE afterwards, since they would be flattered.
    """
    from silotune.report.clinical import calibration_lines

    found = silotune.calibrate(run, file, out, sensitivity=sensitivity, ppv=ppv, overrides=overrides or (), model=model)
    print(*calibration_lines(found), f"Adapter: {out}", sep="\n")


@cli.command()
def export(
    run: RunPath,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    merged: Annotated[bool, typer.Option("--merged", help="Write a whole model, which needs no PEFT.")] = False,
    model: Model = None,
) -> None:
    """Copy out the adapter, or merge it into its base model.

    RUN is a run folder or an adapter folder.
    """
    print(f"{'Model' if merged else 'Adapter'}: {silotune.export(run, out, merged=merged, model=model)}")


@cli.command()
def evaluate(
    run: RunPath,
    file: DataFile = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(help="For generation: rouge_l, bertscore, label_accuracy or toxicity. Repeatable."),
    ] = None,
    group: Annotated[str | None, typer.Option(help="Also score each value of this column.")] = None,
    job: Annotated[Path | None, typer.Option(help="Take the files from this job instead of the run's own.")] = None,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Score an adapter at every site, with intervals and fairness.

    RUN is a run folder or an adapter folder. FILE is a labelled file to use instead of the sites' held-out files.
    """
    from silotune.cli import display

    overrides = [*(overrides or ()), *as_overrides({"evaluation.metrics": metric, "data.group": group})]
    result = silotune.evaluate(run, file, job=job, data_root=data_root, overrides=overrides, model=model)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        display.show_evaluation(result)


@cli.command()
def compare(
    job: JobFile,
    arm: Annotated[
        list[str] | None,
        typer.Option(
            help="An arm to train. Repeatable. Default: base, alone, alone-non-private, pooled, non-private, job."
        ),
    ] = None,
    ablations: Annotated[
        bool, typer.Option("--ablations", help="Add uniform-budget, static-noise and uniform-scales.")
    ] = False,
    strategy: Annotated[list[str] | None, typer.Option(help="Add an arm with this strategy. Repeatable.")] = None,
    epsilon: Annotated[list[float] | None, typer.Option(help="Add an arm with this budget. Repeatable.")] = None,
    seeds: Annotated[int | None, typer.Option(help="How many times to train each arm.")] = None,
    metric: Annotated[str | None, typer.Option(help="The metric by which to compare the arms.")] = None,
    target: Annotated[
        float | None, typer.Option(help="Report how many rounds and bytes each arm needs to reach this score.")
    ] = None,
    audited: Annotated[bool, typer.Option("--audit", help="Audit each arm too.")] = False,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder; finished arms in it are kept. Default: ./runs/JOB-compare.")
    ] = None,
) -> None:
    """Train and tabulate the alternatives: is joining worth it?

    JOB is a job.toml file. Repeat the command to go on after a stop.
    """
    from silotune.cli import display, progress

    flags: dict[str, object] = {
        "arms": arm,
        "ablations": ablations or None,
        "strategies": strategy,
        "epsilons": epsilon,
    }
    flags |= {"seeds": seeds, "metric": metric, "target": target, "audit": audited or None}
    overrides = [*(overrides or ()), *as_overrides({f"compare.{key}": value for key, value in flags.items()})]
    with progress.shown("repeat the command") as watcher:
        result = silotune.compare(job, data_root=data_root, overrides=overrides, out=out, watcher=watcher)
    display.show_comparison(result)


@cli.command()
def audit(
    run: RunPath,
    site: Annotated[Path | None, typer.Option(help="A hospital's site file, to audit an adapter on its data.")] = None,
    part: Annotated[
        list[str] | None,
        typer.Option(help="Run only this audit: memorization, membership or epsilon. You may give several."),
    ] = None,
    max_auc: Annotated[
        float | None, typer.Option(help="Fail unless every membership attack is shown to have an AUC below this.")
    ] = None,
    max_leak: Annotated[float | None, typer.Option(help="Fail unless fewer than this share of passages leak.")] = None,
    members: Annotated[Path | None, typer.Option(help="A file to use instead of the training files.")] = None,
    non_members: Annotated[Path | None, typer.Option(help="A file to use instead of the held-out files.")] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder. Default: the run folder, or audit/ beside the site file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Attack a trained model, to measure what it gives away.

    RUN is a simulation's run folder, or with --site an adapter folder. A gate that is failed, or that has too few
    records to decide, exits with 1.
    """
    from silotune.cli import display, progress

    flags: dict[str, object] = {"audit.parts": part, "audit.max_auc": max_auc, "audit.max_leak": max_leak}
    overrides = [*(overrides or ()), *as_overrides(flags)]
    with progress.shown(None) as watcher:
        result = silotune.audit(
            run,
            site=site,
            members=members,
            non_members=non_members,
            overrides=overrides,
            out=out,
            watcher=None if as_json else watcher,
        )
    if as_json:
        print(result.audit.model_dump_json(indent=2))
    else:
        display.show_audit(result)
    if result.audit.verdict in ("failed", "inconclusive"):
        raise RunError(f"The gate is {result.audit.verdict}. {' '.join(result.audit.reasons)}")


def _flush() -> None:
    """Left to the interpreter's exit, output that finds no room is an ignored exception."""
    try:
        if sys.stdout:
            with writing("standard output"):
                sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def main() -> None:
    """Exit with 0 when done, 2 for bad input, and 1 for any other failure."""
    try:
        with needing_memory(_LESS_MEMORY), writing("a file, or to the output"):
            try:
                cli()
            finally:
                _flush()
    except (SilotuneError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
