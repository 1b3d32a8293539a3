"""Print docs/reference.md, from the schemas and the command line."""

import json
import typing
from collections.abc import Iterator

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from silotune.cli.main import cli
from silotune.schema.columns import Columns, Join
from silotune.schema.deployment import Coordinator
from silotune.schema.job import Job
from silotune.schema.metrics import Scoring
from silotune.schema.settings import Compute, Lora
from silotune.schema.site import Site
from silotune.schema.split import SplitJob


def _parts(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _table(field: FieldInfo) -> type[BaseModel] | None:
    return next((p for p in _parts(field.annotation) if isinstance(p, type) and issubclass(p, BaseModel)), None)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def keys(model: type[BaseModel], path: str = "") -> Iterator[str]:
    inherited = Columns.model_fields if issubclass(model, Columns) and model is not Columns else {}
    yield f"\n### `[{path}]`\n" if path else ""
    if inherited:
        yield "It also takes the keys of a job's `[data]`.\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, field in model.model_fields.items():
        if name not in inherited and not _table(field):
            literals = (part for part in _parts(field.annotation) if typing.get_origin(part) is typing.Literal)
            choices = ", ".join(f"`{choice}`" for part in literals for choice in typing.get_args(part))
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            meaning = f"{field.description} The choices are {choices}." if "," in choices else str(field.description)
            yield _row(f"`{name}`", "" if field.default in (None, [], {}) else default, meaning)
    for name, field in model.model_fields.items():
        if (table := _table(field)) in (Compute, Lora, Scoring) and model is not Job:
            yield f"\n`[{name}]` is as in a job file."
        elif table is Join and model is not Columns:
            yield f"\n`[{path}.{name}]` is like a job's `[data.join]`."
        elif table:
            named = ".NAME" if typing.get_origin(field.annotation) is dict else ""
            yield from keys(table, f"{path}.{name}{named}".lstrip("."))


def commands(group: typing.Any, path: str) -> Iterator[str]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")
            continue
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        yield f"\n### `{' '.join([path, name, *arguments])}`\n\n{command.help}"
        if options := [each for each in command.params if each.param_type_name == "option"]:
            yield "\n| Option | Meaning |\n|---|---|"
            yield from (_row(f"`{each.opts[0]}`", each.help) for each in options)


def reference() -> str:
    head = (
        "# Reference\n\nThis page is for looking up a command or a key. A key that is not listed here is an error. "
        "`make docs` writes the page from the code.\n\n## Commands"
    )
    lines = [head, *commands(typer.main.get_command(cli), "silotune")]
    for title, model in {
        "Job file": Job,
        "Site file": Site,
        "Federation file": Coordinator,
        "Split job file": SplitJob,
    }.items():
        lines += [f"\n## {title}", *keys(model)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
