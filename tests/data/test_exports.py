"""Nested fields, FHIR, and outcomes in a second file."""

import json
import random

import pytest

import silotune
from silotune.data.readers.table import read_table
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.schema.columns import Columns
from tests.data import fhir

NO_YES = ["no", "yes"]


def records(path, task="classification", labels=NO_YES, strict=True, **keys):
    columns = Columns(**keys)
    return to_records(read_table(str(path), columns), columns, task, labels, strict=strict).records


def written(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_a_path_reads_nested_fields_and_a_name_with_a_dot_wins(tmp_path):
    row = {"a": {"b": "nested", "list": [{"x": "one"}, {"x": "two"}]}, "a.c": "flat", "y": {"Is It": "Y"}}
    file = written(tmp_path / "a.jsonl", json.dumps(row) + "\n" + json.dumps(row | {"a": {"list": [{"x": "no"}]}}))
    keys = {"label": "y.is_it", "map": {"y.is_it": {"Y": "yes"}}, "filter": {"a.list.x": ["two"]}}
    (found,) = records(file, text="{a.b} {a.c} {a.list.1.x} {a.list.x}", **keys)
    assert (found.text, found.label) == ("nested flat two one\ntwo", 1)


def test_a_name_matches_without_its_separators_only_if_nothing_else_does(tmp_path):
    file = written(tmp_path / "a.csv", "Export\nPatient Id,The-Note,a b,a_b,label\n7,cough,1,2,no\n")
    (found,) = records(file, text="{the note} {a_b}", label="label", unit="patient_id")
    assert (found.text, found.unit) == ("cough 2", "7")
    with pytest.raises(InputError, match="could mean"):
        records(file, text="{ab}", label="label")


def test_fhir_notes_are_decoded_and_those_without_text_are_named(tmp_path):
    report = {"resourceType": "DiagnosticReport", "id": "r", "subject": {"reference": "urn:uuid:a"}}
    pdf = fhir.attachment("%PDF", "application/pdf")
    resources = [
        fhir.note(1, "Patient/a", pdf, fhir.attachment("José\r\nrests", "text/plain;charset=ISO-8859-1", "latin-1")),
        fhir.note(2, "https://x.example/fhir/Patient/a/_history/2", fhir.attachment("well")),
        fhir.note(3, "Patient/b", fhir.attachment("<style>p{}</style><p>a &lt; b</p><p>c</p>", "text/html")),
        fhir.note(4, "Patient/b", fhir.attachment("wrong chart"), status="entered-in-error"),
        fhir.note(5, "Patient/b", pdf),
        fhir.note(6, "Patient/b", {"url": "Binary/9"}),
        report | {"presentedForm": [fhir.attachment("clear lungs")]},
        report | {"conclusion": "no change"},
    ]
    expected = [("a", "José\nrests"), ("a", "well"), ("b", "a < b\nc"), ("a", "clear lungs"), ("a", "no change")]
    bundle = {"resourceType": "Bundle", "link": [{}], "entry": [{"resource": each} for each in resources]}
    lines = fhir.write(tmp_path / "export" / "DocumentReference.ndjson", resources)
    fhir.write(tmp_path / "export" / "Condition.ndjson", [fhir.condition(1, "Patient/a", "1", 1)])
    for source in (lines, lines.parent, written(tmp_path / "bundle.json", json.dumps(bundle, indent=1))):
        found = records(source, "generation", [], text="{text}", unit="subject.reference")
        assert [(each.unit.removeprefix("Patient/"), each.text) for each in found] == expected
    check = silotune.check(lines)
    assert "1 of the resources, which were entered in error: 'DocumentReference/d4'" in " ".join(check.reading)
    assert "hold a PDF: 'DocumentReference/d5'" in check.warnings[0]
    assert "only link to their text: 'DocumentReference/d6'" in check.warnings[1]


def test_a_broken_attachment_spoils_only_its_own_note(tmp_path):
    broken = fhir.note(2, "Patient/b", {"contentType": "text/plain", "data": "not base64!"})
    file = fhir.write(tmp_path / "a.ndjson", [fhir.note(1, "Patient/a", fhir.attachment("well")), broken])
    assert [each.text for each in records(file, "generation", [], strict=False, text="{text}")] == ["well"]
    with pytest.raises(InputError, match="'DocumentReference/d2': its attachment is not text in base64"):
        records(file, "generation", [], text="{text}")


def test_settings_that_name_a_resources_own_fields_read_it_as_plain_json(tmp_path):
    file = fhir.write(tmp_path / "a.ndjson", [fhir.note(1, "Patient/a", status="entered-in-error")])
    assert [each.text for each in records(file, "generation", [], text="{status}")] == ["entered-in-error"]


def test_conditions_become_the_codes_of_their_own_visit(tmp_path):
    notes = [fhir.note(n, f"Patient/{p}", fhir.attachment("x"), visit=v) for n, p, v in ("1a1", "2a2", "3b1")]
    refuted = {"verificationStatus": {"coding": [{"code": "refuted"}]}}
    conditions = [fhir.condition(n, "Patient/a", code, 1, **more) for n, code, more in [(1, "A", {}), (2, "B", {})]]
    fhir.write(tmp_path / "DocumentReference.ndjson", notes)
    fhir.write(tmp_path / "Condition.ndjson", [*conditions, fhir.condition(3, "Patient/a", "A", 2, **refuted)])
    keys = {"text": "{text}", "unit": "subject.reference", "join": {"file": str(tmp_path), "on": "encounter.reference"}}
    found = records(tmp_path, "multi-label", ["A", "B"], codes="joined.code.coding.code", **keys)
    assert [each.codes for each in found] == [(0, 1), (), ()]
    keys["join"]["filter"] = {"code.coding.code": ["B"]}
    assert [each.label for each in records(tmp_path, label="joined", **keys)] == [1, 0, 0]


def test_check_counts_unmatched_and_repeated_keys(tmp_path):
    for name in "abcd":
        written(tmp_path / "notes" / f"{name}.txt", f"note {name}")
    sheet = "Outcomes\n\nnote;who;outcome\na;p1;yes\nb.txt;p1;no\nb.txt;p1;no\nc;p2;no\nc;p3;no\nz;p4;no\n;p5;no\n"
    join = {"file": str(written(tmp_path / "o.csv", sheet)), "on": {"file": "note"}}
    keys = {"text": "{text}", "label": "joined.outcome", "unit": "joined.who", "join": join}
    check = silotune.check(tmp_path / "notes", columns=keys)
    counts = check.joined.model_dump(exclude={"file", "shared_keys"})
    assert counts == {"rows": 7, "matched": 3, "unmatched": 1, "unused": 2, "repeated_keys": 2}
    assert "1 keys of" in check.errors[0]
    assert "'c.txt': the joined file gives it several patients" in check.skipped[0].first[0]
    assert [(r.unit, r.label) for r in records(tmp_path / "notes", strict=False, **keys)] == [("p1", 1), ("p1", 0)]


def test_a_key_that_two_patients_share_is_refused_unless_the_outcomes_name_the_patient(tmp_path):
    notes = written(tmp_path / "n.csv", "patient,visit,text\na,1,x\nb,1,y\n")
    keys = {"text": "{text}", "label": "joined.died", "unit": "patient"}
    keys["join"] = {"file": str(written(tmp_path / "o.csv", "visit,died\n1,yes\n")), "on": "visit"}
    with pytest.raises(InputError, match="belong to more than one patient"):
        records(notes, **keys)
    written(tmp_path / "o.csv", "visit,died,patient\n1,yes,a\n1,no,b\n")
    assert [each.label for each in records(notes, **keys)] == [1, 0]


def test_one_patients_rows_change_no_other_patients_records(tmp_path):
    chance = random.Random(0)
    odd = ["yes", "no", "", None, ["yes"], {"a": 1}, "\ud800", 7]

    def read(rows):
        for name in ("notes", "outcomes"):
            fhir.write(tmp_path / f"{name}.jsonl", [row for kind, row in rows if kind == name])
        keys = {"text": "{text}", "label": "joined.died", "unit": "patient", "strict": False}
        found = records(
            tmp_path / "notes.jsonl", join={"file": str(tmp_path / "outcomes.jsonl"), "on": "visit"}, **keys
        )
        return [(each.unit, each.text, each.label) for each in found if each.unit != "new"]

    def rows_of(patient, values):
        for number in range(chance.randrange(1, 5)):
            yield "notes", {"patient": patient, "visit": chance.choice([1, 2, ""]), "text": f"{patient}{number}"}
            yield "outcomes", {"patient": patient, "visit": chance.choice([1, 2, ""]), "died": chance.choice(values)}

    seen = 0
    for _ in range(40):
        rows = [row for patient in "abc" for row in rows_of(patient, NO_YES)]
        before = read(rows)
        assert read([*rows_of("new", odd), *rows]) == before
        seen += len(before)
    assert seen > 60


def test_a_fault_in_the_joined_file_names_that_file(tmp_path):
    notes = written(tmp_path / "n.csv", "id,text\n1,x\n")
    join = {"file": str(written(tmp_path / "o.csv", "id,died\n1,yes\n2,no,3\n")), "on": "id"}
    with pytest.raises(InputError, match=r"in .*o\.csv, line 3"):
        records(notes, text="{text}", label="joined.died", join=join)
    with pytest.raises(InputError, match=r"o\.csv has no column 'key' for `join`"):
        records(notes, text="{text}", label="joined.died", join=join | {"on": {"id": "key"}})


def test_the_joined_file_is_neither_sent_to_real_sites_nor_read_for_validation(tmp_path):
    from silotune.server_app.jobs import at_real_sites, job_toml

    text = 'model = "m"\nlabels = ["a", "b"]\nvalidation = "v.csv"\n[data.join]\nfile = "o.csv"\non = "id"\n[sites.n]\n'
    job = silotune.load_job(written(tmp_path / "job.toml", text))
    assert job.data.join.file == str(tmp_path / "o.csv")
    assert job.validation.columns(job.data).join is None
    assert "o.csv" not in job_toml(at_real_sites(job))


@pytest.mark.parametrize(
    "odd",
    [
        fhir.attachment("a long note " * 900),
        fhir.attachment("x", "text/plain; charset*=a; charset*0=b"),
        fhir.attachment("&#" + "9" * 5000 + ";", "text/html"),
    ],
)
def test_no_resource_at_the_top_of_an_export_hides_the_others(tmp_path, odd):
    notes = [fhir.note(n, f"Patient/{n}", fhir.attachment("well")) for n in range(5)]
    first = dict(sorted(fhir.note(9, "Patient/9", odd, contained=[{"resourceType": "Device"}]).items()))
    fhir.write(tmp_path / "part-1.ndjson", [first, *notes])
    assert [each.text for each in records(tmp_path, "generation", [], False, text="{text}")][-5:] == ["well"] * 5


def test_a_table_that_only_mentions_a_resource_type_is_not_fhir(tmp_path):
    for more in ({"resourceType": "DocumentReference"}, {"source": {"resourceType": "DocumentReference"}}):
        file = fhir.write(tmp_path / "a.jsonl", [more | {"subject": p, "text": "x", "label": "no"} for p in "ab"])
        assert [each.unit for each in records(file, text="{text}", unit="subject")] == ["a", "b"]


def test_a_mistyped_path_excludes_nobody_in_silence(tmp_path):
    notes = written(tmp_path / "n.csv", "id,text,label,consent\n1,x,no,given\n")
    join = {"file": str(written(tmp_path / "o.csv", "id,opted_out\n1,yes\n")), "on": "id"}
    for column in ("joined.optout", "consent.withdrawn"):
        with pytest.raises(InputError, match="has no column"):
            records(notes, strict=False, text="{text}", join=join, exclude={column: ["yes"]})
    nested = fhir.write(tmp_path / "a.jsonl", [{"text": "x", "label": "no", "consent": {"withdrawn": "yes"}}])
    with pytest.raises(InputError, match=r"no row has the field 'consent\.gone'"):
        records(nested, exclude={"consent.gone": ["yes"]})
