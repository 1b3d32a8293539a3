"""`init` proposes a sound job, or says that it cannot."""

import csv
import json
import random
import re
import uuid

import pytest

import silotune
from silotune.errors import InputError
from tests import jobs
from tests.data import fhir

SIGNS = ["chest pain", "a mild cough", "a sore throat", "a rash"]


def sentence(number):
    return f"Reports {SIGNS[number % 4]} for {number} days, and was sent home."


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".jsonl":
        return fhir.write(path, rows)
    with path.open("w", newline="") as file:
        cells = ([c if isinstance(c, str | int) else json.dumps(c) for c in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    return path


def proposed(folder, *files, **options):
    job = silotune.load_job(silotune.init(files, folder / "job.toml", **options).job)
    assert not silotune.check_job(folder / "job.toml").errors
    return job


@pytest.mark.parametrize(
    ("column", "value", "task", "labels"),
    [
        ("length_of_stay", lambda n: n * 7 % 83 + 1, "regression", []),
        ("outcome", lambda n: n * 7 % 83 + 1, "regression", []),
        ("label", lambda n: n % 12, "classification", [str(n) for n in range(12)]),
        ("dx", lambda n: ["I10;E11.9", "I10", "J45"][n % 3], "multi-label", ["E11.9", "I10", "J45"]),
        (
            "toxicity_grade",
            lambda n: ["Type 2 decompensated", "100-200"][n % 2],
            "classification",
            ["100-200", "Type 2 decompensated"],
        ),
        ("Befund", lambda n: ["ja", "nein"][n % 2], "classification", ["nein", "ja"]),
        ("names", lambda n: [{"text": "Reports", "label": "VERB"}], "entities", ["VERB"]),
    ],
)
def test_the_task_follows_from_the_column(tmp_path, column, value, task, labels):
    job = proposed(tmp_path, write(tmp_path / "a.csv", [{"note": sentence(n), column: value(n)} for n in range(200)]))
    assert (job.task, job.labels, job.data.text) == (task, labels, "{note}")


def test_a_dialogue_and_its_note_are_a_prompt_and_a_response(tmp_path):
    rows = [
        {"section": "HPI" * (1 + n % 2), "note": sentence(n), "dialogue": f"Doctor: Well? {n} Patient: So so."}
        for n in range(20)
    ]
    job = proposed(tmp_path, write(tmp_path / "a.csv", rows))
    assert (job.task, job.data.prompt, job.data.response) == ("generation", "{dialogue}", "{note}")


def sites(folder, *spellings):
    rows = [[{"note": sentence(n), "label": words[n % 2]} for n in range(20)] for words in spellings]
    return [write(folder / f"site{at}.csv", each) for at, each in enumerate(rows)]


def test_three_ways_to_say_yes_are_two_classes(tmp_path):
    job = proposed(tmp_path, *sites(tmp_path, "NY", ["nein", "ja"], "01"))
    assert job.labels == ["no", "yes"]
    assert [each.labels for each in silotune.check_job(tmp_path / "job.toml").files.values()] == [
        {"no": 10, "yes": 10}
    ] * 3
    assert job.sites["site1"].map == {"label": {"ja": "yes", "nein": "no"}}


def test_other_spellings_are_asked_about(tmp_path):
    with pytest.raises(InputError, match="Say which mean the same"):
        proposed(tmp_path, *sites(tmp_path, "01", "12"))
    files = sites(tmp_path, ["mild", "severe"], ["leicht", "schwer"])
    with pytest.raises(InputError, match=r"--set 'map\.label\.OLD=NEW'"):
        proposed(tmp_path, *files)
    renamed = {"map": {"label": {"leicht": "mild", "schwer": "severe"}}}
    assert proposed(tmp_path, *files, columns=renamed).labels == ["mild", "severe"]


@pytest.mark.parametrize(("real", "named"), [(".jsonl", ".csv"), (".jsonl", ".txt"), (".csv", ".json")])
def test_content_outranks_the_ending(tmp_path, real, named):
    file = write(tmp_path / f"a{real}", [{"note": sentence(n), "label": n % 2} for n in range(20)])
    job = proposed(tmp_path, file.rename(file.with_suffix(named)))
    assert (job.labels, job.data.text) == (["0", "1"], "{note}")


def test_a_model_that_plan_would_refuse_is_refused(tmp_path, model_of):
    file = write(tmp_path / "a.csv", [{"prompt": sentence(n), "response": sentence(n + 1)} for n in range(20)])
    with pytest.raises(InputError):
        silotune.init([file], tmp_path / "job.toml", model=model_of("distilbert"))
    assert not (tmp_path / "job.toml").exists()


def test_omop_notes_and_a_cohort(tmp_path):
    notes = [
        {
            "note_id": n,
            "person_id": n // 2,
            "note_type_concept_id": 1 + n % 2,
            "note_title": "ab"[n % 2] * 5,
            "note_text": sentence(n),
        }
        for n in range(60)
    ]
    cohort = [
        {"cohort_definition_id": 4, "subject_id": n, "cohort_start_date": f"2020-01-{n + 1:02}"} for n in range(9)
    ]
    job = proposed(tmp_path, write(tmp_path / "NOTE.csv", notes), write(tmp_path / "cohort.csv", cohort))
    assert (job.data.text, job.data.unit, job.data.join.on) == ("{note_text}", "person_id", {"person_id": "subject_id"})
    assert silotune.check_job(tmp_path / "job.toml").files["sites.note"].labels == {"no": 42, "yes": 18}


def test_a_folder_of_notes_and_a_sheet(tmp_path):
    (tmp_path / "notes").mkdir()
    for n in range(30):
        (tmp_path / "notes" / f"n{n}.txt").write_text(sentence(n))
    rows = [{"Document": f"n{n}", "MRN": f"{n // 2:05}", "Outcome": "NY"[n % 2]} for n in range(28)]
    job = proposed(tmp_path, tmp_path / "notes", write(tmp_path / "outcomes.csv", rows))
    assert (job.labels, job.data.label, job.data.unit) == (["N", "Y"], "joined.Outcome", "joined.MRN")
    assert silotune.check_job(tmp_path / "job.toml").files["sites.notes"].records == 28


def test_each_site_gets_its_own_outcomes_though_their_keys_are_alike(tmp_path):
    files = []
    for site in ("north", "south"):
        files += [write(tmp_path / f"{site}-notes.csv", [{"mrn": n, "note": sentence(n)} for n in range(20)])]
        files += [write(tmp_path / f"{site}-outcomes.csv", [{"mrn": n, "died": n % 2} for n in range(20)])]
    job = proposed(tmp_path, *files)
    assert [site.join.file for site in job.sites.values()] == [str(files[1]), str(files[3])]


def test_outcomes_with_remarks_are_joined_by_patient_and_visit(tmp_path):
    keys = [{"patient_id": n // 2, "visit": n % 2} for n in range(40)]
    notes = write(tmp_path / "notes.csv", [key | {"note": sentence(n)} for n, key in enumerate(keys)])
    rows = [key | {"outcome": "NY"[key["visit"]], "comment": f"seen again {n}"} for n, key in enumerate(keys)]
    job = proposed(tmp_path, notes, write(tmp_path / "outcomes.csv", rows))
    assert (job.data.label, {*job.data.join.on}) == ("joined.outcome", {"patient_id", "visit"})


def test_an_outcome_that_never_varies_is_not_taken_for_a_list_of_cases(tmp_path):
    notes = write(tmp_path / "notes.csv", [{"mrn": n, "note": sentence(n)} for n in range(40)])
    with pytest.raises(InputError, match="--set label=joined"):
        proposed(tmp_path, notes, write(tmp_path / "o.csv", [{"mrn": n, "outcome": "no"} for n in range(20)]))


def test_files_and_folders_that_are_named_after_patients_enter_no_job(tmp_path):
    for n in range(12):
        (folder := tmp_path / "notes" / ["quist", "ruiz"][n % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{n}.txt").write_text(sentence(n))
    with pytest.raises(InputError, match="whether 'folder' is a label"):
        proposed(tmp_path, tmp_path / "notes")
    with pytest.raises(InputError, match="one patient's"):
        proposed(tmp_path, *folder.iterdir())


def test_a_fhir_export_goes_from_init_to_an_adapter(tmp_path, model_of):
    words = {"386661006": "fever", "49727002": "cough"}
    visits = [(n, f"Patient/{uuid.UUID(int=n // 2)}", list(words)[n % 2]) for n in range(80)]
    notes = [
        fhir.note(n, who, fhir.attachment(f"the patient has {words[code]} today"), visit=f"v{n}")
        for n, who, code in visits
    ]
    conditions = [fhir.condition(n, who, code, f"v{n}") for n, who, code in visits]
    conditions.append(fhir.condition(99, visits[0][1], "86406008", "v0"))
    files = [fhir.write(tmp_path / "export" / f"{r[0]['resourceType']}.000.ndjson", r) for r in (notes, conditions)]
    job = proposed(tmp_path, *files, model=model_of("bert"))
    assert (job.task, sorted(job.labels), job.data.unit) == ("multi-label", sorted(words), "subject.reference")
    result = silotune.run(
        tmp_path / "job.toml", out=tmp_path / "run", overrides=["sites.export.epsilon=200", "rounds=12", "stages={}"]
    )
    assert result.summary.sites["export"].metrics.auroc > 0.9
    assert len(silotune.predict(result.adapter, file=files[0], keep=["subject.reference"])) == 80


FIRST, LAST = ["Ilse", "Tomas", "Priya", "Kwame", "Yuki"], ["Okonkwo", "Vasquez", "Lindqvist", "Brannigan", "Tanaka"]
KINDS = {
    "name": lambda chance, n: f"{FIRST[n % 5]} {LAST[(n // 5 + n) % 5]}",
    "surname": lambda chance, n: LAST[n % 5] + "son" * (n // 5),
    "login": lambda chance, n: f"{FIRST[n % 5][0]}{LAST[n // 5]}".lower(),
    "SAS date": lambda chance, n: f"{n + 1:02}JAN2024",
    "serial": lambda chance, n: f"ZQ{4100 + n}",
    "number": lambda chance, n: str(7_310_000 + 137 * n),
    "reference": lambda chance, n: f"Patient/zq{n}",
    "uuid": lambda chance, n: str(uuid.UUID(int=chance.getrandbits(128))),
    "date": lambda chance, n: f"19{50 + n}-03-1{n % 9}",
    "mail": lambda chance, n: f"zq{n}@example.org",
}


def planted_file(folder, chance):
    """Returns it with its secrets. A column's name may say what it holds, or nothing, or mislead."""
    patients, each = chance.choice([2, 3, 6, 25]), chance.choice([1, 4, 12])
    headers = chance.sample(
        ["who", "x", "Fall", "seen_by", "name", "subject", "folder", "info", "ref", "kunde", "specialist", "triage_rn"],
        3,
    )
    has_unit, has_label, nested = (chance.random() < 0.6 for _ in range(3))
    headers += ["label"] if has_unit and not has_label and chance.random() < 0.5 else []
    values = {
        h: [KINDS[kind](chance, n) for n in range(patients)] for h in headers for kind in [chance.choice([*KINDS])]
    }
    values |= {"patient_id": [f"MRN{88100 + n}" for n in range(patients)]} if has_unit else {}
    rows = []
    for n in range(patients * each):
        row = {header: own[n % patients] for header, own in values.items()}
        row["note"] = f"{row[headers[0]]} has " + " ".join(
            chance.choices(jobs.SIGNS["urgent" if n % 2 else "routine"], k=5)
        )
        row |= {"outcome": row[headers[1]] if n == 7 else ["routine", "urgent"][n % 2]} if has_label else {}
        row |= (
            {headers[2]: chance.choice([{"v": row[headers[2]]}]), "found": [{"text": row[headers[0]], "label": "NAME"}]}
            if nested and not has_label
            else {}
        )
        rows.append(row)
    return write(folder / f"ward{chance.choice(['.csv', '.jsonl'])}", rows), [v for own in values.values() for v in own]


def test_no_planted_id_or_name_reaches_the_job(tmp_path):
    outcomes = []
    for seed in range(150):
        file, secrets = planted_file(tmp_path / str(seed), random.Random(seed))
        try:
            text = silotune.init([file], file.with_name("job.toml")).job.read_text()
        except InputError:
            outcomes.append("refused")
            continue
        assert not [secret for secret in secrets if secret.lower() in text.lower()], (seed, text)
        outcomes.append(re.search(r'task = "(.*)"', text)[1])
    assert outcomes.count("classification") > 50
    assert {"refused", "entities", "generation"} <= {*outcomes}


def test_nor_does_one_reach_a_reply_the_summary_the_report_or_the_card(tmp_path, model_of):
    trained = set()
    for seed in range(30):
        file, secrets = planted_file(folder := tmp_path / str(seed), random.Random(seed))
        try:
            job = silotune.load_job(silotune.init([file], folder / "job.toml", model=model_of("llama")).job)
        except InputError:
            continue
        if job.task in trained:
            continue
        trained.add(job.task)
        columns = job.first_columns.model_dump(exclude_unset=True)
        dataset = {"train": str(file), "test": str(file), "label": None, "unit": None} | columns
        unit = {"ward": {"unit": "patient" if "unit" in columns else "row"}}
        changes = {"datasets": {"default": dataset}, "populations": unit, "policy": {"evaluation": "releasable"}}
        with jobs.federation([jobs.write_hospital(folder / "site", "ward", job.model, **changes)]) as grid:
            remote = jobs.write_remote_job(folder, job.model, ["ward"], task=job.task, labels=job.labels or None)
            grid.run_job(remote, folder / "run")
        left = [str(reply.content) for reply in grid.replies]
        left += [path.read_text(errors="ignore") for path in (folder / "run").rglob("*") if path.is_file()]
        assert len(left) > 12
        assert not [secret for secret in secrets for text in left if secret in text]
    assert len(trained) >= 2
