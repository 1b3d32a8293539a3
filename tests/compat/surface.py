"""What users can name: the Python API, the commands, the files' keys and the Flower app.

Run as a script under the release's code, it writes surface.json. See README.md.
"""

import dataclasses
import dis
import inspect
import json
import tomllib
import typing
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import typer.main
from pydantic import BaseModel

import silotune
from silotune.cli.main import cli
from silotune.schema.deployment import Card, Coordinator, Invitation
from silotune.schema.job import Job
from silotune.schema.site import Site
from silotune.schema.split import SplitJob
from silotune.schema.split_run import Clients

SNAPSHOT = Path(__file__).with_name("surface.json")
FILES = {
    "job": Job,
    "site": Site,
    "split-job": SplitJob,
    "split-clients": Clients,
    "federation": Coordinator,
    "invitation": Invitation,
    "card": Card,
}
LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def public():
    for module in (silotune, silotune.strategies):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("silotune.")


def is_record(kind):
    return is_ours(kind) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def members(kind):
    """The public names that Silotune's own classes give a class, with its fields and what `__init__` assigns."""
    names = set(getattr(kind, "model_fields", ())) | set(getattr(kind, "__dataclass_fields__", ()))
    for base in filter(is_ours, kind.__mro__):
        names |= vars(base).keys() - {"model_config"}
        if inspect.isfunction(init := vars(base).get("__init__")):
            names |= {each.argval for each in dis.get_instructions(init) if each.opname == "STORE_ATTR"}
    return sorted(name for name in names if not name.startswith("_"))


def functions():
    for name, value in public():
        if not inspect.isclass(value):
            yield name, value
            continue
        if inspect.isfunction(value.__init__) and not issubclass(value, BaseModel):
            yield name, value
        for member in members(value):
            found = inspect.getattr_static(value, member, None)
            if inspect.isroutine(found) and not isinstance(found, cached_property):
                yield f"{name}.{member}", getattr(value, member)


def signatures():
    """`name=` has a default, and the keyword-only parameters follow `*`."""

    def bare(parameter):
        default = parameter.empty if parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return {
        name: str(inspect.Signature(map(bare, inspect.signature(value).parameters.values()))).replace("Ellipsis", "")
        for name, value in functions()
    }


def attributes():
    """Those of the public classes, and the fields of the records that functions return, by the way to reach them."""
    found = {}

    def visit(path, annotation, above=()):
        for argument in typing.get_args(annotation):
            visit(path, argument, above)
        if is_record(annotation) and annotation not in above:
            if issubclass(annotation, BaseModel):
                fields = {name: field.annotation for name, field in annotation.model_fields.items()}
            else:
                fields = typing.get_type_hints(annotation)
            found.setdefault(path, set()).update(fields)
            for name, kind in fields.items() if len(above) < 2 else ():
                visit(f"{path}.{name}", kind, (*above, annotation))

    classes = {name: value for name, value in public() if inspect.isclass(value)}
    for name, kind in classes.items():
        bases = [f"is:{base.__name__}" for base in kind.__mro__[1:-1] if base in classes.values() or not is_ours(base)]
        found[name] = {*members(kind), *bases}
    for name, function in functions():
        returned = inspect.signature(function).return_annotation
        # The keys of a job have a section of their own.
        if name != "silotune.load_job":
            visit(f"{name}()", returned)
    return {path: sorted(names) for path, names in found.items()}


def commands():
    """`flags` and `arguments` of each command. A parameter is its type, with `required` or `repeats` if it is so."""
    found = {}

    def describe(parameter):
        kind = "switch" if getattr(parameter, "is_flag", False) else parameter.type.name
        repeats = parameter.multiple or parameter.nargs == -1
        return " ".join([kind, *["required"] * parameter.required, *["repeats"] * repeats])

    def visit(path, command):
        options = [each for each in command.params if each.param_type_name == "option"]
        found[path] = {
            "arguments": [describe(each) for each in command.params if each not in options],
            "flags": {flag: describe(each) for each in options for flag in (*each.opts, *each.secondary_opts)},
        }
        for name, below in getattr(command, "commands", {}).items():
            visit(f"{path} {name}", below)

    visit("silotune", typer.main.get_command(cli))
    return found


def keys():
    """The forms that each key may take, as in JSON Schema. `*` is any name in a table, and `[]` an item of a list."""
    found = {}

    def visit(path, schema, definitions):
        if "$ref" in schema:
            schema = definitions[schema["$ref"].rpartition("/")[2]]
        if choices := schema.get("anyOf", schema.get("oneOf")):
            for choice in choices:
                visit(path, choice, definitions)
            return
        if schema.get("type") == "null":
            return
        form = {key: schema[key] for key in ("type", "enum", "pattern", "required", *LOWER, *UPPER) if key in schema}
        form |= {"enum": [schema["const"]]} if "const" in schema else {}
        below = {f".{key}": value for key, value in schema.get("properties", {}).items()}
        for pattern, value in schema.get("patternProperties", {}).items():
            form["pattern"], below[".*"] = pattern, value
        for step, key in ((".*", "additionalProperties"), ("[]", "items")):
            if isinstance(schema.get(key), dict):
                below[step] = schema[key]
        found.setdefault(path, []).append(form)
        for step, value in below.items():
            visit(path + step, value, definitions)

    for name, model in FILES.items():
        schema = model.model_json_schema()
        visit(name, schema, schema.get("$defs", {}))
    return found


def flower_apps():
    """The components and run config of the repository's own app, and of the one in a coordinator's folder."""
    found = {}
    with TemporaryDirectory() as scratch:
        coordinator = silotune.Federation.create(Path(scratch, "federation"), "localhost:8443").folder
        for name, folder in {"repository": Path(silotune.__file__).parents[1], "written": coordinator / "app"}.items():
            app = tomllib.loads((folder / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
            found[name] = app["components"] | app["config"]
    return found


if __name__ == "__main__":
    sections = []
    for section in (signatures, attributes, commands, keys, flower_apps):
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section().items())
        sections.append(f'"{section.__name__}": {{\n{lines}\n}}')
    SNAPSHOT.write_text("{\n" + ",\n".join(sections) + "\n}\n")
