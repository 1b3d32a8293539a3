"""Seeded properties of the whole reader, from bytes to records."""

import csv
import gzip
import io
import json
import re
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import silotune
from silotune.data.readers.table import read_table
from silotune.data.record import Turn
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.schema.columns import Columns

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=80)
KEYS = {"text": "{note}", "label": "outcome", "unit": "id"}
COLUMNS = Columns(**KEYS)

NOTES = st.sampled_from(["NA", "None", "null", "=1+1", "0.50"]) | st.text("ab ,;|\"'\n\\é€{}", min_size=1, max_size=12)
ROWS = st.lists(
    st.tuples(st.sampled_from(["007", "7", "P1", "p1"]), NOTES.map(str.strip).filter(bool), st.sampled_from([0, 1])),
    min_size=1,
    max_size=5,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


def records(path, strict=True):
    found = to_records(read_table(str(path), COLUMNS), COLUMNS, "classification", ["0", "1"], strict=strict)
    return [(record.unit, record.text, record.label) for record in found.records]


def saved(draw, rows):
    """A file's name and bytes, in one of the ways that people save a table."""
    header = [draw(st.sampled_from([name, name.upper(), f" {name.title()} "])) for name in ("id", "note", "outcome")]
    rows = [[unit, note, draw(st.sampled_from([label, float(label), f" {label} "]))] for unit, note, label in rows]
    order = draw(st.permutations(range(3)))
    header, *rows = ([row[at] for at in order] for row in (header, *rows))
    grid = [*draw(st.sampled_from([[], [["Ward 3"], []]])), header, *draw(st.sampled_from([[], [[]]])), *rows]
    name = draw(st.sampled_from(["f.csv", "f.tsv", "f.txt", "f.xlsx", "f.json", "lines.json", "f.jsonl"]))
    if name == "f.xlsx":
        workbook, raw = openpyxl.Workbook(), io.BytesIO()
        for row in grid:
            workbook.active.append(row)
        workbook.save(raw)
        return name, raw.getvalue()
    objects = [dict(zip(header, row, strict=True)) for row in rows]
    if name == "f.json":
        keyed = {f"r{number}": row for number, row in enumerate(objects)}
        layouts = [objects, {"data": objects}, *([keyed] if "id" in header else [])]
        text = json.dumps(draw(st.sampled_from(layouts)), indent=draw(st.sampled_from([None, 1])), ensure_ascii=False)
    elif "json" in name:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects)
    else:
        file, quoting = io.StringIO(), draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        csv.writer(file, delimiter=draw(st.sampled_from(",;\t")), quoting=quoting, lineterminator="\n").writerows(grid)
        text = file.getvalue()
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    raw = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    return (f"{name}.gz", gzip.compress(raw)) if draw(st.booleans()) else (name, raw)


@SEEDED
@given(ROWS, st.data())
def test_any_way_of_saving_gives_the_same_records_and_checksum(folder, rows, data):
    name, raw = saved(data.draw, rows)
    (folder / name).write_bytes(raw)
    assert records(folder / name) == rows
    (folder / "clean.json").write_text(json.dumps([dict(zip(("id", "note", "outcome"), r, strict=True)) for r in rows]))
    check, clean = (silotune.check(folder / file, columns=KEYS) for file in (name, "clean.json"))
    # An object keyed by id has its keys as one more column.
    assert check.sha256 == clean.sha256 or "key" in check.columns


@SEEDED
@given(ROWS, st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(folder, rows, data):
    name, raw = saved(data.draw, rows)
    start = data.draw(st.integers(0, len(raw)))
    (folder / name).write_bytes(
        raw[:start] + data.draw(st.binary(max_size=4)) + raw[start + data.draw(st.integers(0, 9)) :]
    )
    with suppress(InputError):
        check = silotune.check(folder / name)
        assert check.records + check.filtered <= check.rows == json.loads(check.model_dump_json())["rows"]


@SEEDED
@given(st.lists(st.text('a1 ,;\t"\\', max_size=10), max_size=8))
def test_no_line_is_dropped_silently(folder, lines):
    (folder / "f.csv").write_text("\n".join(["id,note,outcome", *(f"u{line}" for line in lines)]))
    table = read_table(str(folder / "f.csv"), COLUMNS)
    joined = sum(cell.count("\n") for row in table.rows for cell in row.values())
    joined += sum(int(end) - fault.place for fault in table.malformed for end in re.findall(r"line (\d+)", fault.cause))
    assert len(table.rows) + joined + len(table.malformed) == len(lines)


@SEEDED
@given(ROWS, st.tuples(*[st.text(max_size=8) | st.sampled_from(["id", "note", "outcome"])] * 3), st.data())
def test_at_a_site_one_more_row_changes_no_other(folder, rows, extra, data):
    at, delimiter = data.draw(st.integers(0, len(rows))), data.draw(st.sampled_from(",;\t"))
    with (folder / "f.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["id", "note", "outcome"], *rows[:at], extra, *rows[at:]])
    found = records(folder / "f.csv", strict=False)
    assert rows in (found, found[:at] + found[at + 1 :])


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Sum up.", "input": "Q", "output": "A"},
        {"Instruction": "Sum up.\n\nQ", "Output": "A"},
        {"conversations": [{"from": "human", "value": "Sum up.\n\nQ"}, {"from": "gpt", "value": "A"}]},
        [{"role": "user", "content": "Sum up.\n\nQ"}, {"role": "assistant", "content": "A"}],
    ],
)
def test_alpaca_and_sharegpt_files_need_no_settings(folder, row):
    (folder / "f.json").write_text(json.dumps([row]))
    found = to_records(read_table(str(folder / "f.json")), Columns(), "generation", [], strict=True)
    assert found.records[0].turns == (Turn("user", "Sum up.\n\nQ"), Turn("assistant", "A"))


def test_names_and_labels_match_whatever_space_is_inside_them(folder):
    (folder / "f.csv").write_text('"Patient\nID",text,label\n7,a,not\u00a0urgent\n', encoding="utf-8")
    columns = Columns(unit="patient id")
    table = read_table(str(folder / "f.csv"), columns)
    (record,) = to_records(table, columns, "classification", ["urgent", "not urgent"], strict=True).records
    assert (record.unit, record.label) == ("7", 1)


def test_a_file_copied_from_a_page_keeps_its_line_numbers(folder):
    (folder / "f.csv").write_text("```csv\nid,note,outcome\n7,a,1\n```\n")
    table = read_table(str(folder / "f.csv"))
    assert (table.rows, table.places, table.malformed) == ([{"id": "7", "note": "a", "outcome": "1"}], (3,), ())
