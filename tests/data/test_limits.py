import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from silotune.data.readers.limits import LIMITS, MAX_COLUMNS, MAX_NESTING, MAX_RECORD_CHARACTERS, UNLIMITED, Limits
from silotune.data.readers.table import read_table
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.schema.columns import Columns

TEXTS = [f"note {number} {'x' * 1000}" for number in range(50)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "f.csv").write_text("\n".join(["text", *TEXTS]))
    (folder / "f.csv.gz").write_bytes(gzip.compress((folder / "f.csv").read_bytes()))
    (folder / "f.json").write_text(json.dumps([{"text": text} for text in TEXTS]))
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), folder / "f.parquet")
    workbook = openpyxl.Workbook()
    for text in ["text", *TEXTS]:
        workbook.active.append([text])
    workbook.save(folder / "f.xlsx")
    (folder / "texts").mkdir()
    for number, text in enumerate(TEXTS):
        (folder / f"texts/{number:02}.txt").write_text(text)
    return folder


@pytest.mark.parametrize("name", ["f.csv", "f.csv.gz", "f.json", "f.parquet", "f.xlsx", "texts"])
def test_every_format_is_held_to_the_limits_once_unpacked(files, name):
    source = str(files / name)
    with pytest.raises(InputError, match=r"limit of 0\.04 MB, once unpacked"):
        read_table(source, limits=Limits(size=40_000))
    with pytest.raises(InputError, match="limit of 49 rows"):
        read_table(source, limits=Limits(rows=49))
    for limits in (Limits(size=100_000, rows=51), UNLIMITED):
        assert [row["text"] for row in read_table(source, limits=limits).rows] == TEXTS


def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "f.csv").open("wb") as file:
        file.truncate(int(LIMITS.size) + 1)
    monkeypatch.setattr(Limits, "read", lambda *_: pytest.fail("the file was read"))
    with pytest.raises(InputError, match="limit of 2,000 MB"):
        read_table(str(tmp_path / "f.csv"))


def test_too_many_columns(tmp_path):
    (tmp_path / "f.csv").write_text("text" + ",a" * MAX_COLUMNS)
    with pytest.raises(InputError, match="20,001 columns"):
        read_table(str(tmp_path / "f.csv"))


def nested(levels):
    return json.loads("[" * levels + '"deep"' + "]" * levels)


@pytest.mark.parametrize(
    ("fits", "exceeds", "cause"),
    [
        ("x" * MAX_RECORD_CHARACTERS, "x" * (MAX_RECORD_CHARACTERS + 1), "above the limit of 5,000,000"),
        (nested(MAX_NESTING), nested(MAX_NESTING + 1), "limit of 32 levels"),
    ],
    ids=["length", "nesting"],
)
def test_a_row_past_a_limit_stops_a_user_and_at_a_site_only_itself(tmp_path, fits, exceeds, cause):
    rows = [{"text": fits}, {"text": exceeds}, {"text": "last", "unread": exceeds}]
    (tmp_path / "f.json").write_text(json.dumps(rows))
    arguments = read_table(str(tmp_path / "f.json")), Columns(), "generation", []
    assert [record.row for record in to_records(*arguments, strict=False).records] == [0, 2]
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        to_records(*arguments, strict=True)


def test_an_endless_number_does_not_spoil_a_json_array(tmp_path):
    (tmp_path / "f.json").write_text(f'[{{"text": {"9" * 5000}}}, {{"text": "b"}}]')
    assert read_table(str(tmp_path / "f.json")).rows == [{"text": "9" * 5000}, {"text": "b"}]
