"""The commands that lead from a file to a job."""

import json
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import silotune
from silotune.cli.options import AsJson, DataRoot, JobFile, Overrides, group
from silotune.errors import InputError

commands = group("")

TaskName = Annotated[
    Literal["classification", "multi-label", "generation", "entities", "regression"] | None,
    typer.Option("--task", help="What the model should learn. Default: guessed from the columns."),
]


@commands.command()
def check(
    file: Annotated[str, typer.Argument(metavar="FILE", hidden=True)],
    test: Annotated[str | None, typer.Option(help="The held-out file, to find units and texts in both.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of [data], such as unit=mrn, or of the TOML file."),
    ] = None,
    task: TaskName = None,
    model: Annotated[str | None, typer.Option(help="Count tokens with this model's tokenizer.")] = None,
    max_length: Annotated[
        int | None, typer.Option(min=1, help="The number of tokens at which texts are cut. Default: 256.")
    ] = None,
    data_root: DataRoot = None,
    as_json: AsJson = False,
) -> None:
    """Show how a data file is read, and what is wrong with it.

    FILE is a data file, or a job or site file whose data files are all checked. Rows that would stop a run exit with 2.
    """
    from silotune.cli import findings

    options: dict[str, Any] = {"test": test, "task": task, "model": model, "max_length": max_length}
    options = {name: value for name, value in options.items() if value is not None}
    if file.lower().endswith(".toml"):
        if options:
            flag = "--" + next(iter(options)).replace("_", "-")
            raise InputError(f"{flag} is for a data file. Change a key of {file} with --set instead.")
        job = silotune.check_job(file, data_root=data_root, overrides=overrides or ())
        lines = [line for name, each in job.files.items() for line in findings.lines(each, f"[{name}] ")]
        document, errors = job.model_dump(), job.errors
    else:
        if data_root:
            raise InputError("--data-root is for a job file. Give the data file's own path instead.")
        found = silotune.check(file, columns=_data_keys(overrides), **options)
        lines, document, errors = list(findings.lines(found)), found.model_dump(), found.errors
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        _say(lines)
    if errors:
        raise InputError("\n".join(errors))


@commands.command()
def init(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", hidden=True)],
    out: Annotated[Path, typer.Option(help="The new job file.")] = Path("job.toml"),
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Set a key of [data], such as text={note}, instead of having it guessed."
        ),
    ] = None,
    task: TaskName = None,
    model: Annotated[str | None, typer.Option(help="Id or folder of the model. Default: a small one.")] = None,
) -> None:
    """Propose a job file for your data files, and say what was guessed.

    Each FILE becomes a site, except that north-test.csv is taken as the held-out file of north.csv, and a file with
    outcomes and no texts is joined to the notes. FILE may be a folder of notes, or a FHIR export.
    """
    result = silotune.init(files, out, columns=_data_keys(overrides), task=task, model=model)
    _say([f"Job: {result.job}", "Guessed:", *(f"  {guess}" for guess in result.guesses)])
    _say(f"Warning: {warning}" for warning in result.warnings)
    _say([f"Read the job, then: silotune run {_argument(out)}"])


@commands.command()
def app(
    job: JobFile,
    out: Annotated[Path, typer.Option(help="The app folder.")],
    data_root: DataRoot = None,
    overrides: Overrides = None,
) -> None:
    """Write a Flower app folder for a job, with no code in it.

    JOB is a job.toml file. `flwr run` takes the folder.
    """
    result = silotune.app(job, out, data_root=data_root, overrides=overrides or ())
    connection = "" if result.simulated else " CONNECTION"
    _say([f"App: {result.folder}", *(f"Warning: {warning}" for warning in result.warnings)])
    if result.simulated and not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
        _say(
            ["To keep Ray from asking cloud metadata addresses where it runs: echo '{}' > ~/ray_bootstrap_config.yaml"]
        )
    quiet = "FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1"
    _say([f"To train into {result.run}:", f"  {quiet} flwr run {_argument(result.folder)}{connection} --stream"])


def _data_keys(overrides: list[str] | None) -> dict[str, Any]:
    """`data.unit=mrn` is taken too, as a job spells it. `unit=` is kept, since it says not to guess one."""
    from silotune.io.files import apply_overrides

    pairs = [override.strip().removeprefix("data.") for override in overrides or ()]
    return apply_overrides({}, ['unit=""' if pair.replace(" ", "") == "unit=" else pair for pair in pairs])


def _argument(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def _say(lines: Iterable[str]) -> None:
    """Names and values are the user's, and may hold what a terminal would obey, or what its locale cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        plain = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
        print(plain.encode(encoding, "backslashreplace").decode(encoding))
