import csv
import io
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silotune.data.readers.table import read_table
from silotune.errors import InputError
from silotune.schema.columns import Columns

ROWS = [{"id": "007", "note": "pain, mild", "outcome": "yes"}, {"id": "7", "note": "NA", "outcome": "None"}]
CLEAN = 'id,note,outcome\n007,"pain, mild",yes\n7,NA,None\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delimited")

    def read(content, name="f.csv", **columns):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(str(folder / name), Columns(**columns))

    return read


def cells(table):
    return [list(row.values()) for row in table.rows]


SAVED_AS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "semicolons": "id;note;outcome\n007;pain, mild;yes\n7;NA;None",
    "tabs": "id\tnote\toutcome\n007\tpain, mild\tyes\n7\tNA\tNone\n",
    "declared delimiter": "sep=:\nid:note:outcome\n007:pain, mild:yes\n7:NA:None\n",
    "title": "Ward 3 export\n\n" + CLEAN,
    "padded title": "Ward 3 export,,\nPrinted:,Monday,\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("yes\n", "yes\n\n,,\n") + "  \n",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in header": CLEAN.replace("outcome", "outcome,"),
    "spaces after commas": 'id, note, outcome\n007, "pain, mild", yes\n7, NA, None\n',
    "space after quote": CLEAN.replace('mild"', 'mild" '),
    "joined exports": CLEAN.replace("yes\n", "yes\n\ufeffid,note,outcome\n"),
    "ctrl-z": CLEAN + "\x1a",
}


@pytest.mark.parametrize("hint", [{}, {"text": "{note}", "label": "outcome"}])
@pytest.mark.parametrize("way", SAVED_AS)
def test_ways_of_saving_give_the_same_rows(read, way, hint):
    table = read(SAVED_AS[way], **hint)
    assert (table.rows, table.malformed, table.columns) == (ROWS, (), ("id", "note", "outcome"))


def test_the_settings_find_a_header_below_a_title_as_wide_as_the_table(read):
    table = read("Ward 3, north wing, 2024\n" + CLEAN, text="{note}", label="outcome")
    assert table.rows == ROWS
    assert "The header is on line 2" in table.notes[1]


def test_excels_unicode_text_is_a_table(read):
    assert read(SAVED_AS["tabs"].encode("utf-16"), "f.txt", text="{note}").rows == ROWS


def test_a_file_without_a_header(read):
    text = "a1\t1\t\tFine.\na1\t0\t*\tNot fine.\n"
    assert read(text, "f.tsv").rows[0] == {"column_1": "a1", "column_2": "1", "column_3": "", "column_4": "Fine."}
    assert [row["s"] for row in read(text, "f.tsv", header=["a", "b", "c", "s"]).rows] == ["Fine.", "Not fine."]


def test_a_number_as_a_name_is_still_a_header(read):
    assert read("age,2024\n50,1\n60,2\n").columns == ("age", "2024")


def test_blank_and_repeated_names(read):
    assert read(",note,note,note_1\n0,a,b,c\n").columns == ("column_1", "note_2", "note_3", "note_1")


def test_one_column_is_not_split_at_semicolons(read):
    assert cells(read("text\na; b\ntext\nc; d\n")) == [["a; b"], ["text"], ["c; d"]]


def test_stray_quotes_in_an_unquoted_tsv_stay_text(read):
    texts = ['"Open', "plain", 'closed"', '"Hi," she said', 'a 5" cut', '"never closed']
    table = read("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "f.tsv")
    assert cells(table) == [[text, "1"] for text in texts]


def test_a_stray_quote_swallows_no_other_row(read):
    table = read('text,label\n"open,1\nplain,0\n"two\nlines",1\n"a \\"b\\", c",0\n')
    assert cells(table) == [['"open', "1"], ["plain", "0"], ["two\nlines", "1"], ['a "b", c', "0"]]
    assert table.places == (2, 3, 4, 6)


def test_malformed_rows_are_kept_with_their_lines(read):
    table = read('text,label\n"a\nb",1\nc,d,1\ne\n"f, g,1\nh,0\n')
    assert cells(table) == [["a\nb", "1"], ["h", "0"]]
    assert [(fault.place, fault.cause) for fault in table.malformed] == [
        (4, "the row has 3 cells, not 2"),
        (5, "the row has 1 cell, not 2"),
        (6, "a quote is misplaced or never closed"),
    ]


def test_a_short_row_is_not_torn_to_fit(read):
    table = read('text,label\na,1\n"b,0"\n')
    assert (cells(table), [fault.place for fault in table.malformed]) == ([["a", "1"]], [3])


def test_a_very_long_cell(read):
    assert len(read(f'text,label\n"{"x" * 500_000}",1\n').rows[0]["text"]) == 500_000


def test_quotes_that_never_close_take_linear_time(read):
    start = time.process_time()
    table = read("text,label\n" + 'x","y\n' * 20_000)
    assert len(table.rows) == 20_000
    assert time.process_time() - start < 10


def test_a_quote_is_no_delimiter(read):
    with pytest.raises(InputError, match="cannot be the `delimiter`"):
        read(CLEAN, delimiter='"')


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('ab ,;"\n\\é', max_size=8), max_size=6), st.sampled_from(",;\t"), st.booleans())
def test_reads_what_the_csv_module_writes(read, texts, delimiter, quote_all):
    rows = [[str(number), text, "yes"] for number, text in enumerate(texts)]
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([["id", "text", "label"], *rows])
    assert cells(read(file.getvalue())) == rows


@settings(derandomize=True, deadline=None, database=None)
@given(st.text('a1 ,;\t"\n\\\0', max_size=40), st.sampled_from(["\n" * 4, "text,label\n"]))
def test_no_text_raises(read, text, header):
    table = read(header + text)
    assert all(tuple(row) == table.columns[: len(row)] for row in table.rows)


@pytest.mark.parametrize("note", ["x;id;note;outcome;a;b;c", "x\tid\tnote\toutcome\ty", "x|id|note|outcome|y"])
def test_a_note_that_looks_like_a_header_does_not_change_how_other_rows_are_read(read, note):
    table = read(f"{CLEAN}8,{note},no\n", text="{note}", label="outcome", unit="id")
    assert cells(table) == [*(list(row.values()) for row in ROWS), ["8", note, "no"]]
