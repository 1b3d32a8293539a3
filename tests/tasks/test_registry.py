import ast
from pathlib import Path
from typing import get_args

import pytest

import silotune
from silotune.errors import InputError
from silotune.schema.tasks import TaskName
from silotune.tasks import task_named

NAMES = get_args(TaskName)


def test_every_task_is_registered_and_an_unknown_one_is_refused():
    assert [task_named(name).name for name in NAMES] == list(NAMES)
    with pytest.raises(InputError, match="no task 'ranking'"):
        task_named("ranking")


def comparisons_with_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Match):
            names = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            if names & {*NAMES}:
                yield ast.unparse(node)


def test_no_code_compares_a_tasks_name():
    assert len([*comparisons_with_names('task == "entities"; task in ("generation",); task == other')]) == 2
    files = Path(silotune.__file__).parent.rglob("*.py")
    assert [(file.name, found) for file in files for found in comparisons_with_names(file.read_text())] == []
