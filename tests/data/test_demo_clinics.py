import csv
import re
from collections import Counter, defaultdict

import pytest

from silotune.data.demo.clinics import CLINICS, LABELS, write_clinics


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("demo") / "clinics"
    write_clinics(made)
    return made


@pytest.fixture(scope="module")
def tables(folder):
    return {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in folder.glob("*.csv")}


def test_everything_says_that_it_is_synthetic(folder, tables):
    assert set(tables) == {*CLINICS, *(f"{name}-test" for name in CLINICS), "validation"}
    assert "synthetic" in (folder / "README.txt").read_text()
    for row in (row for table in tables.values() for row in table):
        assert list(row) == ["patient_id", "note", "triage", "synthetic"]
        assert re.fullmatch(r"SYN-[A-Z]-\d{4}", row["patient_id"])
        assert row["triage"] in LABELS
        assert row["synthetic"] == "yes"


def test_files_share_no_patient_and_no_note(tables):
    visits = {name: Counter(row["patient_id"] for row in table) for name, table in tables.items()}
    assert [len(visits[name]) for name in CLINICS] == [620, 540, 470]
    assert [len(visits[f"{name}-test"]) for name in CLINICS] == [150] * 3
    assert len(tables["validation"]) == pytest.approx(300, abs=30)
    assert len(set().union(*visits.values())) == sum(map(len, visits.values()))
    assert {count for counts in visits.values() for count in counts.values()} == {1, 2, 3, 4}
    notes = [row["note"] for table in tables.values() for row in table]
    assert len(set(notes)) == len(notes)
    assert all(17 <= len(note.split()) <= 48 for note in notes)


def test_clinics_differ_in_urgent_rate(tables):
    rates = [sum(row["triage"] == "urgent" for row in tables[name]) / len(tables[name]) for name in CLINICS]
    assert rates == pytest.approx([0.43, 0.49, 0.36], abs=0.035)


def test_a_patient_keeps_an_age(tables):
    ages = defaultdict(set)
    for row in (row for table in tables.values() for row in table):
        ages[row["patient_id"]].add(re.search(r"\d+", row["note"])[0])
    assert {len(seen) for seen in ages.values()} == {1}


def test_the_seed_decides_every_byte(folder, tmp_path):
    write_clinics(tmp_path / "same")
    write_clinics(tmp_path / "other", seed=1)
    assert all((tmp_path / "same" / path.name).read_bytes() == path.read_bytes() for path in folder.iterdir())
    assert (tmp_path / "other" / "north.csv").read_bytes() != (folder / "north.csv").read_bytes()
