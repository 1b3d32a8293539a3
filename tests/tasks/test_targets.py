"""Lists of codes, numbers, and the windows of a long note."""

import json

import pytest

import silotune
from silotune.data.readers.table import Table
from silotune.data.record import Record
from silotune.data.records import to_records
from silotune.data.tokens import Encoder
from silotune.errors import InputError
from silotune.io.files import read_toml
from silotune.schema.columns import Columns
from tests import tiny
from tests.tasks import files


def read(cell, task, labels, **keys):
    table = Table("t", ("text", "y"), [{"text": "a", "y": cell}])
    return to_records(table, Columns(**keys), task, labels, strict=True).records[0]


@pytest.mark.parametrize(
    "cell", ["I10;250.10", " i10 , 250.10|Z99", '["250.10", "I10"]', '["I10", 250.10]', ["I10", "250.10", "I10"]]
)
def test_codes_in_one_cell(cell):
    assert read(cell, "multi-label", ["250.1", "250.10", "I10"], codes="y").codes == (1, 2)


@pytest.mark.parametrize("cell", ["", None, "[]", []])
def test_a_row_with_no_codes_has_none_of_the_labels(cell):
    assert read(cell, "multi-label", ["I10"], codes="y").codes == ()


@pytest.mark.parametrize(("cell", "value"), [("3.5", 3.5), ("3,5", 3.5), ("0,125", 0.125), (-2, -2.0), ("1e3", 1000.0)])
def test_numbers(cell, value):
    assert read(cell, "regression", [], label="y").value == value


@pytest.mark.parametrize("cell", ["1,250", "3 days", "nan", "1e999", "", "1_0"])
def test_what_is_no_plain_number_is_refused(cell):
    with pytest.raises(InputError, match=r"not a plain number|is empty"):
        read(cell, "regression", [], label="y")


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
@pytest.mark.parametrize("words", [3, 30, 31, 57, 200])
def test_windows_are_those_of_the_stock_tokenizer(family, words):
    text, tokenizer = " ".join((tiny.WORDS * 4)[:words]), tiny.tokenizer(family)
    (example,) = Encoder(tokenizer, "classification", 32, "all").encode([Record(0, "a", text)])
    stock = tokenizer(text, truncation=True, max_length=32, stride=4, return_overflowing_tokens=True)["input_ids"]
    assert [list(window.ids) for window in example.windows] == stock


def test_of_a_pair_the_longer_text_is_read_in_windows():
    tokenizer = tiny.tokenizer("bert")
    record = Record(0, "a", "chest pain", " ".join(tiny.WORDS))
    (example,) = Encoder(tokenizer, "classification", 16, "all").encode([record])
    texts = [tokenizer.decode(window.ids) for window in example.windows]
    assert all(text.startswith("[CLS] chest pain [SEP]") and text.endswith("[SEP]") for text in texts)
    assert {word for text in texts for word in text.split()} >= {*tiny.WORDS}


@pytest.mark.parametrize(
    ("column", "name", "expected"),
    [
        ("spans", "entities", {"task": "entities", "labels": ["Finding", "Person"]}),
        ("codes", "codes", {"task": "multi-label", "labels": list(files.CODES)}),
        ("days", "score", {"task": "regression", "range": [0.0, 40.0]}),
    ],
)
def test_init_proposes_the_task(tmp_path, column, name, expected):
    rows = map(json.loads, files.write_notes(tmp_path / "all.jsonl", 200).read_text().splitlines())
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"note": row["note"], name: row[column]}) for row in rows))
    job = read_toml(silotune.init([tmp_path / "a.jsonl"], tmp_path / "job.toml").job)
    assert {key: job[key] for key in expected} == expected
    assert not silotune.check_job(tmp_path / "job.toml").errors


def test_init_proposes_whole_notes_and_check_uses_the_models_own_limit(tmp_path, model_of):
    (tmp_path / "a.csv").write_text("note,label\n" + "".join(f"{'mild cough ' * 400}{n},{n % 2}\n" for n in range(20)))
    assert read_toml(silotune.init([tmp_path / "a.csv"], tmp_path / "job.toml").job)["training"] == {"keep": "all"}
    for family in ("bert", "roberta", "gpt2"):
        assert (
            silotune.check(tmp_path / "a.csv", model=model_of(family), max_length=4096).cut.max_length == tiny.POSITIONS
        )
