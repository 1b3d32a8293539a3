"""Later code may add to what the release let users name, and may neither remove nor narrow any of it."""

import json
import math
import pkgutil

import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from silotune.runtime.app_folder import COORDINATOR_APP, SERVER_APP
from tests.compat import surface

RELEASED = json.loads(surface.SNAPSHOT.read_text())


def broken(section, still_holds):
    """The released entries of a section that are gone or narrower, each with what it was and what it is."""
    now = getattr(surface, section)()
    return {
        name: {"released": was, "now": now.get(name)}
        for name, was in RELEASED[section].items()
        if name not in now or not still_holds(was, now[name])
    }


def parameters(signature):
    """The positional ones in order, and for each name whether a call needs it."""
    parts = signature[1:-1].split(", ")
    star = next((at for at, part in enumerate(parts) if part.startswith("*")), len(parts))
    needed = {part.rstrip("="): not part.endswith("=") and part[0] != "*" for part in parts if part not in ("", "*")}
    return [part.rstrip("=") for part in parts[:star] if part], needed


def takes_the_same_calls(was, now):
    (order, needed), (new_order, newly_needed) = parameters(was), parameters(now)
    return (
        new_order[: len(order)] == order
        and needed.keys() <= newly_needed.keys()
        and all(needed.get(name) for name, is_needed in newly_needed.items() if is_needed)
    )


def takes_the_same_words(was, now):
    old, new = ({**each["flags"], **dict(enumerate(each["arguments"]))} for each in (was, now))
    kept = all(
        name in new and (words.split()[0] == new[name].split()[0] or widened(words, new[name]))
        for name, words in old.items()
    )
    return (
        kept
        and all("repeats" in new[name] for name, words in old.items() if "repeats" in words)
        and all("required" in old.get(name, "") for name, words in new.items() if "required" in words)
    )


def widened(was, now):
    return now.startswith("text") and not was.startswith("switch")


def bound(form, inclusive, exclusive, sign):
    """The larger, the narrower."""
    limits = [(sign * form[key], key == exclusive) for key in (inclusive, exclusive) if key in form]
    return max(limits, default=(-math.inf, False))


def covers(was, now):
    ranges = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
    return (
        (now.get("type") in (was.get("type"), None) or (was.get("type"), now["type"]) == ("integer", "number"))
        and ("enum" not in now or ("enum" in was and set(was["enum"]) <= set(now["enum"])))
        and now.get("pattern") in (was.get("pattern"), None)
        and set(now.get("required", ())) <= set(was.get("required", ()))
        and all(bound(now, *limits) <= bound(was, *limits) for limits in ranges)
        and all(now.get(key, 0) <= was.get(key, 0) for key in surface.LOWER[2:])
        and all(now.get(key, math.inf) >= was.get(key, math.inf) for key in surface.UPPER[2:])
    )


def takes_the_same_values(was, now):
    return all(any(covers(old, new) for new in now) for old in was)


def test_functions_and_methods_take_the_same_calls():
    assert broken("signatures", takes_the_same_calls) == {}


def test_classes_and_results_keep_their_attributes():
    assert broken("attributes", lambda was, now: set(was) <= set(now)) == {}


def test_commands_keep_their_flags_and_arguments():
    assert broken("commands", takes_the_same_words) == {}


def test_files_keep_their_keys_and_values():
    assert broken("keys", takes_the_same_values) == {}


def test_flower_apps_keep_their_components_and_run_config():
    def keeps(was, now):
        """A new coordinator names a wrapper, which runs the released ServerApp."""
        return was.items() <= (now | {"serverapp": now["serverapp"].replace(COORDINATOR_APP, SERVER_APP)}).items()

    assert broken("flower_apps", keeps) == {}


@pytest.mark.parametrize(("component", "kind"), [("serverapp", ServerApp), ("clientapp", ClientApp)])
def test_the_paths_in_users_app_folders_lead_to_the_apps(component, kind):
    assert isinstance(pkgutil.resolve_name(RELEASED["flower_apps"]["written"][component]), kind)


@pytest.mark.parametrize(
    ("rule", "narrow", "wide"),
    [
        (takes_the_same_calls, "(a)", "(a, b=, *, c=)"),
        (takes_the_same_calls, "(a, b)", "(a, b=)"),
        (takes_the_same_calls, "(a, *, b=)", "(a, b=)"),
        (takes_the_same_words, {"arguments": ["path required"], "flags": {}}, {"arguments": ["path"], "flags": {}}),
        (takes_the_same_words, {"arguments": [], "flags": {}}, {"arguments": [], "flags": {"--a": "switch"}}),
        (takes_the_same_values, [{"enum": ["a"]}], [{"enum": ["a", "b"]}]),
        (takes_the_same_values, [{"exclusiveMinimum": 0}], [{"minimum": 0}]),
        (takes_the_same_values, [{"maximum": 1}], [{}]),
        (takes_the_same_values, [{"type": "integer"}], [{"type": "integer"}, {"type": "string"}]),
        (takes_the_same_values, [{"required": ["a"]}], [{}]),
    ],
)
def test_the_rules_permit_widening_and_not_narrowing(rule, narrow, wide):
    assert (rule(narrow, wide), rule(wide, narrow)) == (True, False)
