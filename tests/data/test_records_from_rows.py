import json
import tomllib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silotune.data.readers.table import Table, read_table
from silotune.data.record import UNSUPERVISED, Record, Turn
from silotune.data.records import MissingColumnError, to_records
from silotune.errors import InputError
from silotune.schema.columns import Columns
from silotune.tasks import task_named

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
TURNS = (Turn("user", "Q"), Turn("assistant", "A"))


def convert(rows, task="classification", job=("no", "yes"), strict=True, labelled=True, **columns):
    table = Table("f.json", tuple({key: None for row in rows for key in row}), rows)
    return to_records(table, Columns(**columns), task, job, strict=strict, labelled=labelled)


def column(name, values, **others):
    return [{"text": "t", "label": "yes"} | others | {name: value} for value in values]


def test_defaults_and_loose_matching():
    result = convert([{" Text": " cafe\u0301 \0", "LABEL": " Yes "}, {"text": 3.0, "label": "no"}])
    assert result.records == [Record(0, "row 1", "café", label=1), Record(1, "row 2", "3", label=0)]


@pytest.mark.parametrize(
    ("job", "values", "expected"),
    [(["0", "1"], [1, 1.0, "1.0", "0"], [1, 1, 1, 0]), (["a", "A"], "Aa", [1, 0]), (["False", "True"], [True], [1])],
)
def test_label_values(job, values, expected):
    assert [record.label for record in convert(column("label", values), job=job).records] == expected


def test_templates_only_substitute():
    row = {"gpt-3.5 turbo": ["a", "b"], "q": "{label}", "label": "no"}
    record = convert([row], text="{{{q}}}", text_pair="P: {gpt-3.5 turbo}").records[0]
    assert (record.text, record.pair) == ("{{label}}", "P: a\nb")
    for template in ("{q.__class__}", "{q:>9}", "{q[0]}"):
        with pytest.raises(MissingColumnError):
            convert([row], text=template)


@pytest.mark.parametrize(("template", "message"), [("note", 'text = "{note}"'), ("{note", "stray '{'")])
def test_bad_templates(template, message):
    with pytest.raises(InputError, match=message):
        convert(column("note", "a"), text=template)


def test_filters_see_the_files_values_and_templates_the_mapped_ones():
    rows = [{"ward": ward, "label": label} for ward, label in [("N", 1.0), ("s", 1), ("n ", "-"), ("n", "0")]]
    result = convert(
        rows,
        text="{ward}",
        filter={"Ward": "n"},
        exclude={"label": ["-"]},
        map={"label": {"0": "no", "1": "yes"}, "ward": {"n": "north"}},
    )
    assert [(record.row, record.text, record.label) for record in result.records] == [(0, "north", 1), (3, "north", 0)]
    assert result.filtered == 2


def test_units_are_never_matched_loosely():
    rows = column("id", ["007", " 7 ", 7, 7.0, "ab", "AB"])
    assert [record.unit for record in convert(rows, unit="id").records] == ["007", "7", "7", "7", "ab", "AB"]
    assert convert(rows, unit="id", exclude={"id": ["7", "ab"]}).filtered == 4


@pytest.mark.parametrize(("pattern", "unit"), [("post: (.*) Q", "a\nb"), (r"\d+", "12")])
def test_unit_patterns(pattern, unit):
    result = convert(column("text", ["post: a\nb Q12", "other"]), strict=False, unit="text", unit_pattern=pattern)
    assert [record.unit for record in result.records] == [unit]
    assert "row 2: `unit_pattern` is not found" in result.problems[0]


def test_multi_label():
    rows = [{"text": "t", "a": "Yes", "b": 0.0}, {"text": "t", "a": "", "b": True}]
    assert [record.flags for record in convert(rows, "multi-label", "ba").records] == [(0, 1), (1, UNSUPERVISED)]
    declared = {"z": "a", "X": "b", "unwanted": "absent"}
    assert convert(rows, "multi-label", "xyz", labels=declared).records[0].flags == (0, UNSUPERVISED, 1)
    assert task_named("multi-label", "xyz").supervised(Columns(labels=declared)) == ["x", "z"]
    assert task_named("multi-label", "ba").supervised(Columns()) == ["b", "a"]
    with pytest.raises(InputError, match="'a' holds '2'"):
        convert(column("a", [2]), "multi-label", "a")


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": CHAT}, {}),
        ({"Messages": json.dumps(CHAT)}, {}),
        ({"c": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {"messages": "c"}),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, CHAT[1]]}, {}),
        ({"prompt": "Q", "response": "A", "text": "t"}, {}),
        ({"ask": "Q", "input": "", "output": "A"}, {"prompt": "{ask}\n\n{input}", "response": "{output}"}),
    ],
)
def test_generation_layouts(row, columns):
    assert convert([row], "generation", **columns).records[0].turns == TURNS
    assert convert([row], "generation", labelled=False, **columns).records[0].turns == TURNS[:1]


def test_plain_text_for_generation():
    assert convert([{"text": "t"}], "generation").records == [Record(0, "row 1", "t")]


@pytest.mark.parametrize("cell", [CHAT[:1], "Q", {"role": "user"}, [{"role": "nurse", "content": "Q"}], [1], None])
def test_unusable_messages(cell):
    result = convert([{"messages": cell}], "generation", strict=False)
    assert (result.records, len(result.problems)) == ([], 1)


def test_prediction_needs_only_the_text():
    rules = {"unit": "id", "map": {"label": {"1": "yes"}}, "exclude": {"label": "-"}}
    assert [record.text for record in convert([{"text": "a"}, {"text": None}], labelled=False, **rules).records] == [
        "a",
        "",
    ]
    with pytest.raises(MissingColumnError):
        convert([{"text": "a"}], labelled=False, filter={"ward": "n"})


@pytest.mark.parametrize("strict", [True, False])
def test_a_missing_column_suggests_the_nearest(strict):
    with pytest.raises(MissingColumnError, match=r"no column 'patient' for `unit`.*Did you mean 'patient_id'"):
        convert(column("patient_id", "1"), strict=strict, unit="patient")


def test_the_suggested_lines_work_as_they_are():
    rows = column("label", ["2", "1", "2", "y"])
    with pytest.raises(InputError, match=r"3 of 4 rows(?s:.*)'2' \(2\), '1' \(1\)") as error:
        convert(rows, map={"label": {"y": "yes"}})
    rename, exclude = (tomllib.loads(line) for line in str(error.value).splitlines()[-2:])
    assert [record.label for record in convert(rows, **rename).records] == [1, 0, 1, 1]
    assert convert(rows, **rename, **exclude).filtered == 3


def test_bad_rows_stop_a_user_and_not_a_site(tmp_path):
    path = tmp_path / "f.csv"
    path.write_bytes(b'id,text,label\n1,"a\nb",yes\n2,,no\n3,c,d,no\n,e,no\n5,\x81,no\n6,f,maybe\n')
    arguments = read_table(str(path)), Columns(text="Note: {text}", unit="id"), "classification", ["no", "yes"]
    causes = ["the text is empty", "the row has 4", "the unit is empty", "`text` is not valid", "the label 'maybe'"]
    expected = [f"line {line}: {cause}" for line, cause in enumerate(causes, 4)]
    result = to_records(*arguments, strict=False)
    assert result.records == [Record(0, "1", "Note: a\nb", label=1)]
    assert all(problem.startswith(f"{path}, {start}") for problem, start in zip(result.problems, expected, strict=True))
    with pytest.raises(InputError, match="5 of 6 rows are unusable") as error:
        to_records(*arguments, strict=True)
    assert all(start in str(error.value) for start in expected)


def test_an_empty_result_stops_a_user_and_not_a_site():
    with pytest.raises(InputError, match=r"leave none of its 2 rows.*'ward' holds 'n', 's'"):
        convert(column("ward", "ns"), filter={"ward": "e"})
    assert convert(column("ward", "ns"), strict=False, filter={"ward": "e"}).filtered == 2
    assert convert([], strict=False).records == []


def test_a_deeply_nested_cell_is_only_a_problem():
    cell = []
    for _ in range(5000):
        cell = [cell]
    assert "nested too deeply" in convert(column("text", [cell]), strict=False).problems[0]


NAMES = st.sampled_from(["text", "Text", "TEXT", "label", "Label", "id", "yes", "no", "messages", "role", "content"])
SCALARS = st.one_of(
    st.sampled_from(["yes", "user", "assistant", "\ud800", None, True]),
    st.text(max_size=4),
    st.floats(),
    st.integers(),
    st.binary(max_size=3),
    st.decimals(allow_nan=False),
    st.dates(),
)
CELLS = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=4)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(NAMES, CELLS), st.sampled_from(["classification", "multi-label", "generation"]))
def test_at_a_site_no_row_raises_or_changes_another(extra, task):
    row = {"Text": "t", "Label": "yes", "id": 7, "yes": 1, "no": 0}
    rules = {"unit": "id", "exclude": {"label": "-"}, "map": {"label": {"1": "yes"}}}
    alone = convert([row], task, strict=False, **rules)
    both = convert([{"id": 8} | extra, row], task, strict=False, **rules)
    assert both.records[-1] == replace(alone.records[0], row=1)
    assert len(both.records) + len(both.problems) + both.filtered == 2
    "".join(both.problems).encode()
