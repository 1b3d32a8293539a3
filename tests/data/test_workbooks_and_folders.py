import datetime
import io
import re
import zipfile

import openpyxl
import pytest

from silotune.data.readers.table import read_table
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.schema.columns import Columns

TABLE = [["id", "note", "outcome"], ["007", "pain,\nmild", 1], [7, "NA", 0.0]]
ROWS = [{"id": "007", "note": "pain,\nmild", "outcome": "1"}, {"id": "7", "note": "NA", "outcome": "0"}]
NAMED = {"text": "{note}", "label": "outcome"}


def book(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def read(tmp_path):
    def read(workbook, edit=lambda xml: xml, **columns):
        saved = io.BytesIO()
        workbook.save(saved)
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "f.xlsx", "w") as new:
            for name in old.namelist():
                new.writestr(name, edit(old.read(name).decode()) if "worksheets/" in name else old.read(name))
        return read_table(str(tmp_path / "f.xlsx"), Columns(**columns))

    return read


@pytest.mark.parametrize("hint", [{}, NAMED])
@pytest.mark.parametrize(
    "sheets",
    [
        {"data": TABLE},
        {"data": [["Ward 3"], [], *TABLE[:2], [], [" "], TABLE[2]]},
        {"data": [["Who", None, "What"], *TABLE]},
        {"data": [*TABLE[:2], TABLE[0], TABLE[2]]},
        {"about": [["Exported on Monday"], ["by the ward"]], "empty": [], "data": TABLE},
    ],
    ids=["clean", "title and blank rows", "two header rows", "repeated header", "after other sheets"],
)
def test_layouts_of_a_workbook(read, sheets, hint):
    table = read(book(**sheets), **hint)
    assert (table.rows, table.columns, table.malformed) == (ROWS, ("id", "note", "outcome"), ())


def test_several_tables_are_told_apart_by_their_columns_or_by_name(read):
    assert read(book(codes=[["code", "meaning"], [1, "yes"]], data=TABLE), **NAMED).rows == ROWS
    twins = book(North=TABLE, South=TABLE[:2])
    with pytest.raises(InputError, match=r"several tables: 'North', 'South'\. Set `sheet`"):
        read(twins, **NAMED)
    south = read(twins, sheet="south")
    assert (south.rows, south.notes[1]) == (ROWS[:1], "Sheets that were not read: 'North'.")
    with pytest.raises(InputError, match=r"no sheet 'East'.*'North', 'South'"):
        read(twins, sheet="East")
    twins["South"].sheet_state = "hidden"
    assert read(twins).rows == ROWS


def test_cells_read_as_excel_shows_them(read):
    day = datetime.datetime(2024, 1, 31)
    workbook = book(data=[["text", "n"], [7, 1], [day, 2], [day.replace(hour=9), 3], [True, 4], ["a_x000D_\nb", 5]])
    workbook["data"]["A2"].number_format = "000"
    texts = [row["text"] for row in read(workbook).rows]
    assert texts == ["007", "2024-01-31", "2024-01-31 09:00:00", "true", "a\nb"]


def test_a_formula_gives_its_stored_result_or_else_its_text(read):
    workbook = book(data=[["text", "label"], ["=pain> 3", "=1+1"], ["b", '=""']])

    def calculated(xml):
        xml = re.sub(r"(<f>1\+1</f>)<v\s*(/>|></v>)", r"\1<v>2</v>", xml)
        return xml.replace('<c r="B3">', '<c r="B3" t="str">')

    table = read(workbook, calculated)
    assert table.rows == [{"text": "=pain> 3", "label": "2"}, {"text": "b", "label": ""}]
    assert "no stored result, read as their own text: 1." in table.notes[1]


def test_a_range_that_is_declared_too_small_loses_no_row(read):
    def shrunk(xml):
        assert 'ref="A1:C3"' in xml
        return xml.replace('ref="A1:C3"', 'ref="A1:A1"')

    assert read(book(data=TABLE), shrunk).rows == ROWS


def test_a_sheet_without_a_header(read):
    assert read(book(data=TABLE[1:])).columns == ("column_1", "column_2", "column_3")
    table = read(book(data=[*TABLE[1:], [8, "a", 1, "more"]]), header=TABLE[0])
    assert (table.rows, [fault.place for fault in table.malformed]) == (ROWS, [3])


def test_at_a_site_no_cell_of_a_workbook_spoils_another_row(read):
    odd = [[8, "#N/A", 1], [9, 1e300, 1], [10, "x_xD800_", 1], [11, "note", "outcome", None, None, "stray"]]
    workbook = book(data=[TABLE[0], *odd, *TABLE[1:]])
    workbook["data"]["B3"].number_format = "yyyy-mm-dd"
    columns = NAMED | {"unit": "id"}
    found = to_records(read(workbook, **columns), Columns(**columns), "classification", ["0", "1"], strict=False)
    assert [(record.unit, record.text) for record in found.records[-2:]] == [("007", "pain,\nmild"), ("7", "NA")]
    assert [fault.place for fault in found.faults] == [4, 5]


def test_what_only_looks_like_a_workbook(read, tmp_path):
    with pytest.raises(InputError, match="damaged workbook"):
        read(book(data=TABLE), lambda xml: xml[: len(xml) * 2 // 3])
    with zipfile.ZipFile(tmp_path / "f.zip", "w") as archive:
        archive.writestr("notes.csv", "text\na\n")
    (tmp_path / "page.xls").write_text("<html><table><tr><td>a")
    (tmp_path / "old.xls").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1")
    for name, cause in [("f.zip", "Unpack it"), ("page.xls", "HTML"), ("old.xls", "old or password-protected")]:
        with pytest.raises(InputError, match=cause):
            read_table(str(tmp_path / name))


def test_a_folder_of_text_files(tmp_path):
    files = {
        "yes/007.txt": "Zoë\r\nfainted".encode("utf-16"),
        "no/2024/7.TXT": "café".encode("cp1252"),
        "no/cut.txt": "ab".encode("utf-16")[:-1],
        "no/empty.txt": b"",
        "scan.pdf": b"%PDF-",
        ".hidden/x.txt": b"x",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    columns = Columns(label="folder", unit="file", unit_pattern=r"(\d+)\.")
    table = read_table(str(tmp_path), columns)
    found = to_records(table, columns, "classification", ["no", "yes"], strict=False)
    assert [(r.unit, r.text, r.label) for r in found.records] == [("7", "café", 0), ("007", "Zoë\nfainted", 1)]
    assert "file 'no/cut.txt': it is not valid text" in found.problems[0]
    assert "file 'no/empty.txt': the text is empty" in found.problems[1]
    assert "'loop', 'scan.pdf'" in table.notes[1]


def test_a_folder_without_texts(tmp_path):
    assert read_table(str(tmp_path)).rows == []
    (tmp_path / "north.csv").touch()
    (tmp_path / "README.md").write_text("About these files")
    with pytest.raises(InputError, match=r"Name a data file in it, from 'north\.csv'"):
        read_table(str(tmp_path))
