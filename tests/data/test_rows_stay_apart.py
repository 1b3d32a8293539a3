"""One patient's row neither changes how the others are read, nor hides them."""

import csv
import io
import json

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import silotune
from silotune.data.readers.table import read_table
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.schema.columns import Columns

SEEDED = settings(derandomize=True, deadline=None, database=None)
NOTES = st.lists(st.sampled_from(["note", "label", "id", "a", '"', "\n", *"\t,;|"]), max_size=7).map("".join)
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apart")

    def read(name, content, **keys):
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_table(str(folder / name), Columns(**keys))

    return read


def written(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(rows)
    return file.getvalue()


@SEEDED
@given(st.lists(st.tuples(NOTES.map("P{}".format), NOTES), max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_a_quoted_file_gives_its_rows_whatever_they_hold(read, rows, delimiter, with_unit):
    keys = {"text": "{note}", "quoted": True} | ({"unit": "id"} if with_unit else {})
    table = read("f.csv", written([("id", "note"), *rows], delimiter), **keys)
    assert ([tuple(row.values()) for row in table.rows], table.malformed, table.detected) == (rows, (), ())


@SEEDED
@given(st.lists(st.text('a",', max_size=4), max_size=5))
def test_a_file_without_quoting_gives_its_lines_whatever_they_hold(read, notes):
    table = read("f.tsv", "note\tid\n" + "".join(f"{note}\t7\n" for note in notes), text="{note}", quoted=False)
    assert [row["note"] for row in table.rows] == notes


@pytest.mark.parametrize("note", ["x;note;label;y", "x\tnote\tlabel"])
def test_no_note_passes_for_the_header_where_one_column_is_named(read, note):
    table = read("f.csv", f"Note\n\nday,note\n1,a\n2,{note}\n", text="{note}")
    assert [row["note"] for row in table.rows] == ["a", note]


def test_check_warns_where_tabs_and_quotes_can_be_read_in_two_ways(tmp_path):
    (tmp_path / "f.tsv").write_text('id\tnote\nP1\t"Vitals:\nBP\t120"\nP2\tfine\n')
    for keys, rows in (({}, 3), ({"quoted": True}, 2), ({"quoted": False, "delimiter": "\\t"}, 3)):
        found = silotune.check(tmp_path / "f.tsv", columns={"text": "{note}", "unit": "id"} | keys)
        assert (found.rows, any("first on line 2" in warning for warning in found.warnings)) == (rows, not keys)


@pytest.mark.parametrize(
    ("name", "content", "keys", "detected"),
    [
        ("f.csv", "id,text\n1,a\n", {}, ()),
        ("f.tsv", "id\ttext\n1\ta\n", {}, ("quoted",)),
        ("f.csv", "text\na\n", {}, ("header", "delimiter")),
        ("f.csv", "1,a\n2,b\n", {"header": ["id", "text"]}, ("delimiter",)),
        ("f.txt", "a\n", {}, ("file_format",)),
        ("f.txt", "a\n", {"file_format": "text"}, ()),
    ],
)
def test_keys_that_were_chosen_by_looking_at_records_are_listed(read, name, content, keys, detected):
    assert read(name, content, text="{text}", **keys).detected == detected


SORTED = [[1, "aa", "no"], [2, "bb", "yes"], ["id", "note", "outcome"], ["P3", "cc", "no"], ["P4", "dd", "yes"]]


@pytest.mark.parametrize("rows", [SORTED, SORTED[1:], [SORTED[0], SORTED[3], SORTED[2]]], ids=["two", "one", "last"])
@pytest.mark.parametrize("name", ["f.csv", "f.xlsx"])
def test_records_that_were_sorted_above_the_header_are_no_title(tmp_path, name, rows):
    (tmp_path / "f.csv").write_text(written([["Ward 3"], *rows], ","))
    workbook = openpyxl.Workbook()
    for row in [["Ward 3"], *rows]:
        workbook.active.append(row)
    workbook.save(tmp_path / "f.xlsx")
    columns = Columns(text="{note}", label="outcome")
    table = read_table(str(tmp_path / name), columns)
    assert len(table.rows) + len(table.malformed) == len(rows) - 1
    with pytest.raises(InputError, match=r"(line|row) 2: the row stands above the header"):
        to_records(table, columns, "classification", ["no", "yes"], strict=True)


def test_a_title_may_share_a_number_with_the_table(read):
    assert read("f.csv", "Page,1\ntext,label\na,1\nb,0\n").malformed == ()


@pytest.mark.parametrize("odd", [{"note": "c", "id": 3}, [{"note": "c"}], [], None])
def test_one_odd_patient_in_an_object_keyed_by_id(read, odd):
    rows = read("f.json", {"p1": {"note": "a"}, "p2": {"note": "b"}, "p3": odd}, text="{note}", unit="id").rows
    assert (rows[:2], len(rows)) == ([{"id": "p1", "note": "a"}, {"id": "p2", "note": "b"}], 3)
    for chats in ({"p1": CHAT}, {"p1": CHAT, "p2": CHAT}):
        rows = read("f.json", chats | {"p3": odd}, messages="value", unit="id").rows
        assert rows[:-1] == [{"id": key, "value": CHAT} for key in chats]


def test_the_key_stays_a_column_of_every_row_that_is_asked_for_it(read):
    rows = read("f.json", {"p1": {"note": "a"}, "p2": {"note": "b", "id": 3}}, text="{note}", unit="key").rows
    assert [row["key"] for row in rows] == ["p1", "p2"]


def test_what_lies_beside_the_table_in_a_json_file_is_named(read):
    table = read("f.json", {"about": {"note": "Exported on Monday"}, "visits": [{"note": "a"}]}, text="{note}")
    assert (table.rows, table.notes[1]) == ([{"note": "a"}], "Keys that were not read: 'about'.")
    with pytest.raises(InputError, match="several tables"):
        read("f.json", '{"data": [{"text": "a"}], "data": [{"text": "b"}]}')


@pytest.mark.parametrize("keys", [{}, {"text": "{text}"}])
def test_a_simulation_and_its_sites_agree_that_a_txt_file_is_a_table(read, keys):
    assert read("f.txt", "text,label\na,1\n", **keys).rows == [{"text": "a", "label": "1"}]
