import ast
from dataclasses import MISSING, fields
from pathlib import Path
from typing import get_args

import pytest

import silotune
from silotune.privacy.mechanisms import mechanism_named
from silotune.privacy.mechanisms.base import Mechanism
from silotune.schema.settings import MechanismName

NAMES = get_args(MechanismName)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_in_the_schema_has_its_mechanism(name):
    mechanism = mechanism_named(name)
    assert mechanism.name == name
    if mechanism.clips_units:
        assert mechanism.isolates_rows
    if mechanism.approves_automatically or mechanism.noisy_scores:
        assert mechanism.accounted


def test_an_unknown_name_raises():
    with pytest.raises(LookupError, match="dp-sgd"):
        mechanism_named("dp_sgd")


def test_no_property_has_a_default():
    assert [each.name for each in fields(Mechanism) if (each.default, each.default_factory) != (MISSING, MISSING)] == []


def comparisons_with_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Match):
            names = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)} & {*NAMES}
            # "none" is also a policy for scores, and a kind of quantisation.
            if names - {"none"} or (names and "mechanism" in ast.unparse(node)):
                yield ast.unparse(node)


def test_only_the_schema_and_the_mechanisms_compare_a_mechanisms_name():
    assert len([*comparisons_with_names('a == "dp-sgd"; job.mechanism in ("none",); scores != "none"')]) == 2
    root = Path(silotune.__file__).parent
    files = (file for file in root.rglob("*.py") if not {"schema", "mechanisms"} & {*file.relative_to(root).parts})
    assert [(file.name, found) for file in files for found in comparisons_with_names(file.read_text())] == []
