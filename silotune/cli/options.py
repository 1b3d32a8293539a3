"""Arguments and options that several commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", hidden=True)]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", hidden=True)]
DataFile = Annotated[str | None, typer.Argument(metavar="[FILE]", hidden=True)]
DataRoot = Annotated[Path | None, typer.Option(help="Where the job's relative paths start. Default: its folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a key of the file. KEY= alone unsets it. You may give several."
    ),
]
RunOut = Annotated[Path | None, typer.Option(help="The run folder. Default: a new one under ./runs.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the run folder's last checkpoint.")]
StatsEpsilon = Annotated[float | None, typer.Option("--epsilon", help="What each site spends. Default: 0.3.")]
StatsOut = Annotated[Path | None, typer.Option("--out", help="A folder for the results. Default: ./runs/JOB-stats.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JsonLogs = Annotated[bool, typer.Option("--json-logs", help="Log one JSON object a line.")]
Model = Annotated[str | None, typer.Option(help="The id or folder of the base model, if it has moved.")]
SiteFile = Annotated[Path, typer.Option("--site", help="The site file, or its folder. Default: this folder.")]
HERE = Path()


def group(text: str) -> typer.Typer:
    return typer.Typer(
        help=text, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


def as_overrides(flags: dict[str, object]) -> list[str]:
    """The flags that were given. JSON's strings, numbers and lists are TOML's too."""
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in flags.items() if value not in (None, [])]
