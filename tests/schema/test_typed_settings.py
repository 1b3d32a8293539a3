"""Job and site files as people type and paste them."""

import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silotune import InputError, load_job
from silotune.data.readers.table import read_table
from silotune.io.files import MAX_SETTINGS_BYTES, csv_text, load_toml
from silotune.schema.job import MAX_SITES, Job
from silotune.schema.site import Site
from silotune.server_app.jobs import job_toml
from tests.schema.test_job_files import JOB, SITE

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=80)
FILES = st.sampled_from([(JOB, Job), (SITE, Site)])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "file.toml"

    def load(content, schema=Job, overrides=()):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_toml(path, schema, overrides)

    return load


@SEEDED
@given(FILES, st.data())
def test_any_way_of_saving_gives_the_same_settings(load, file, data):
    text, schema = file

    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    lines = [
        pick("", "\t", "\u00a0") + line.replace(" = ", pick("=", "\u00a0= "), 1) + pick("", " ", " # it's 5\" long")
        for line in text.splitlines()
    ]
    lines = ["```toml", *lines, "```"] if pick(False, True) else lines
    raw = pick("\n", "\r\n", "\r").join(lines).encode(pick("utf-8", "utf-8-sig", "utf-16", "cp1252"))
    assert load(raw, schema) == load(text, schema)


@SEEDED
@given(FILES, st.data())
def test_any_slip_of_the_hand_is_read_or_refused_in_one_line(load, file, data):
    text, schema = file
    at = data.draw(st.integers(0, len(text)))
    slip = data.draw(st.text("\"'[]{}=.,\\#\n 0-ex\0\u201c", max_size=3))
    try:
        outcome = load(text[:at] + slip + text[at + data.draw(st.integers(0, 3)) :], schema)
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, schema) or ("file.toml" in outcome and "\n" not in outcome)


KEYS = [*Job.model_fields, "data.text", "data.map", "data.unit_pattern", "sites.north.epsilon", "lora.rank"]
VALUES = ["0", "3", "-1", "0.5", "1e999", "nan", "true", "x", "[]", '["a", "b"]', "{}", "{a={b=1}}", "2024-01-01"]


@SEEDED
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from([*VALUES, "a{99999999999}"])), max_size=2))
def test_any_job_that_is_accepted_reads_back_the_same(load, pairs):
    job = load(JOB)
    with suppress(InputError):
        job = load(JOB, overrides=[f"{key}={value}" for key, value in pairs])
    assert load(job_toml(job)) == job


def test_a_no_break_space_in_a_text_is_kept(load):
    for quotes in ('"', "'", '"""', "'''"):
        assert load(JOB.replace('"{note}"', f"{quotes}a\u00a0{{note}}{quotes}")).data.text == "a\u00a0{note}"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"some/model"', "\u201csome/model\u201d", "straight quotes"),
        ('"some/model"', "some/model", "Put text in double quotes"),
        ('"north.csv"', r'"C:\Users\north.csv"', "backslashes"),
        ("0.5", "0,5", "'epsilon = 0,5'. A decimal needs a point"),
        ("0.5", ".5", "digit on both sides"),
        ("0.5", '"0.5"', "without quotes"),
        ("0.5", "", "Give the key a value"),
        ("epsilon = 0.5", "epsilon: 0.5", "no colon"),
        ("epsilon = 0.5", "epsilon = 0.5\nepsilon = 1", "occurs twice"),
        ("[sites.north]", "[sites.north wing]", "cannot hold a space"),
        ("[data]", "tensorboard = True\n[data]", "small letters"),
        ("[data]", "rounds = 10.0\n[data]", "whole number"),
        ("[data]", 'task = "Generation"\n[data]', "Did you mean 'generation'?"),
        ("[data]", "epsilon = 1\n[data]", "It belongs under [privacy], or under [sites.NAME]"),
        ('unit = ""', "rounds = 3", "`sites.south`: unknown key 'rounds'. It belongs at the top of the file"),
        ('["nö", 1]', '"no, yes"', "Write a list"),
        ("0.5", "[" * 33 + "]" * 33, "limit of 32 levels"),
        ("0.5", "[" * 5000, "limit of 32 levels"),
        ("0.5", "9" * 5000, "thousands of digits"),
        ("[data]", "#" * MAX_SETTINGS_BYTES, "limit of 20 MB"),
        ('unit = ""', "".join(f"[sites.s{n}]\n" for n in range(MAX_SITES)), "1,002 entries, above the limit of 1,000"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_slip_is_named_with_its_fix(load, old, new, message):
    with pytest.raises(InputError) as error:
        load(JOB.replace(old, new))
    assert message in str(error.value)


def test_a_windows_path_that_happens_to_be_valid_toml(tmp_path):
    (tmp_path / "job.toml").write_text(JOB.replace("north.csv", r"exports\north.csv"), encoding="utf-8")
    with pytest.raises(InputError, match="forward slashes"):
        read_table(load_job(tmp_path / "job.toml").sites["north"].train)


@SEEDED
@given(st.lists(st.text('=+-@\uff1d a1;,"\t\r\n', max_size=6), min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_no_cell_of_a_csv_file_is_a_formula_whichever_separator_opens_it(texts, separator):
    written = csv_text([[1, *texts]])
    opened = [cell for row in csv.reader(io.StringIO(written, newline=""), delimiter=separator) for cell in row]
    assert not any(cell.startswith(tuple("=+-@\uff1d")) for cell in opened)
    (row,) = csv.reader(io.StringIO(written, newline=""))
    assert [cell.replace("'", "") for cell in row] == ["1", *texts]


def test_numbers_in_a_csv_file_stay_numbers():
    assert csv_text([[-0.5, "-0.5", "a - b"]]) == "-0.5,'-0.5,a - b\r\n"
