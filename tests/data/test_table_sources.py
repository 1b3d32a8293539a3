import gzip
import json
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from silotune.data.readers.table import locate, read_table
from silotune.errors import InputError

ROWS = [{"text": "mild pain", "label": 1}, {"text": "NA", "label": 0}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(str(tmp_path / name))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("f.json", json.dumps(ROWS)),
        ("f.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("f.json", LINES),
        ("f.jsonl", "\n" + LINES.replace("\n", "\r\n\r\n")),
        ("f.jsonl", "[\n" + ",\n".join(LINES.splitlines()) + "\n]"),
        ("f.JSONL.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("export", LINES),
        ("f.json", "".join(json.dumps(row, indent=2) for row in ROWS)),
        ("f.json", json.dumps({"version": 2, "data": ROWS})),
        ("f.json", json.dumps({"text": ["mild pain", "NA"], "label": [1, 0]})),
        ("f.json", json.dumps({"text": {"0": "mild pain", "1": "NA"}, "label": {"0": 1, "1": 0}})),
    ],
)
def test_json_layouts(read, name, content):
    table = read(name, content)
    assert (table.rows, table.columns, table.malformed) == (ROWS, ("text", "label"), ())


def test_an_object_keyed_by_id(read):
    assert read("f.json", '{"007": {"text": "a"}}').rows == [{"id": "007", "text": "a"}]
    assert read("f.json", '{"007": {"id": 3}}').rows == [{"key": "007", "id": 3}]
    assert read("f.json", '{"7": "yes", "7": "no"}').rows == [{"id": "7", "value": "yes"}, {"id": "7", "value": "no"}]


def test_one_json_line_is_one_row(read):
    assert read("f.json", json.dumps(ROWS[0])).rows == ROWS[:1]


@pytest.mark.parametrize("name", ["f.json", "f.jsonl"])
@pytest.mark.parametrize("line", ['{"text": "cut', "[" * 5000, '{"text": "a", "text": "b"}', "3"], ids=range(4))
def test_a_broken_line_is_kept_as_malformed(read, name, line):
    table = read(name, f"{line}\n{LINES}")
    assert (table.rows, [fault.place for fault in table.malformed]) == (ROWS, [1])


def test_plain_text_has_a_row_for_each_filled_line(read):
    table = read("f.txt", ' \n"one", two\n\n[three]\n')
    assert (table.rows, table.places) == ([{"text": '"one", two'}, {"text": "[three]"}], (2, 4))


def test_the_digest_follows_the_rows_and_not_the_format(read, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "f.parquet")
    parquet = read_table(str(tmp_path / "f.parquet"))
    assert parquet.rows == ROWS
    assert (
        parquet.digest() == read("f.jsonl", LINES).digest() == read("f.csv", "label,text\n1,mild pain\n0,NA").digest()
    )
    assert parquet.digest() != read("f.csv", "label,text\n1,mild pain\n1,NA").digest()


def test_an_unreadable_parquet_cell_spoils_only_its_row(tmp_path):
    text = pyarrow.array([b"fine", b"\xff"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": text}), tmp_path / "f.parquet")
    table = read_table(str(tmp_path / "f.parquet"))
    assert (table.rows, [fault.place for fault in table.malformed]) == ([{"text": "fine"}], [2])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.json", '[\n{"text": "a"},\n{"text": ', "line 3, column 10: not valid JSON"),
        ("f.json", "[" * 5000, "nested too deeply"),
        ("f.json", json.dumps({"train": ROWS, "test": ROWS}), "several tables: 'train', 'test'"),
        ("f.csv", b"PK\x03\x04...", "workbook"),
        ("f.csv.gz", gzip.compress(b"text\na\n", mtime=0)[:-6], "damaged gzip"),
        ("f.parquet", "text\na\n", "not a readable Parquet file"),
    ],
    ids=range(6),
)
def test_unreadable_files(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "north.csv").touch()
    with pytest.raises(InputError, match=r"Did you mean 'north\.csv'"):
        read_table(str(tmp_path / "nort.csv"))


def test_locate(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    located = [locate(source, Path("/jobs")) for source in ("a.csv", "/d/a.csv", "~/a.csv", "hf:org/x:train")]
    assert located == ["/jobs/a.csv", "/d/a.csv", "/home/ann/a.csv", "hf:org/x:train"]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def test_a_saved_data_set(datasets, tmp_path):
    folder = tmp_path / "saved"
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(folder, num_shards={"train": 2})
    assert read_table(str(folder / "train")).rows == read_table(f"hf:{folder}:train").rows == ROWS
    with pytest.raises(InputError, match=r"Name one of its splits: .*train"):
        read_table(str(folder))


def test_a_hugging_face_source(datasets, tmp_path):
    folder = tmp_path / "notes"
    folder.mkdir()
    (folder / "train.jsonl").write_text(LINES)
    assert read_table(f"hf:{folder}:train").rows == ROWS
    assert read_table(f"hf:{folder}:default:train[:1]").rows == ROWS[:1]
    with pytest.raises(InputError, match=r"could not be loaded .*train"):
        read_table(f"hf:{folder}:test")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:org/x", "hf:NAME:SPLIT"),
        ("hf:pandas:train", "hf:NAME:SPLIT"),
        ("hf:org/x:train", r"install .silotune\[datasets"),
    ],
)
def test_refused_hugging_face_sources(monkeypatch, source, message):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=message):
        read_table(source)
