"""From a hospital's files to a job: `check`, `init` and `app`."""

import asyncio
import csv
import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from flwr.cli.config_utils import load_and_validate
from transformers import AutoTokenizer

import silotune
from silotune.api.predicting import Prediction
from silotune.cli import predictions
from silotune.data.inspect.pairing import pair_files
from tests import jobs

TRAIN = """\
Ward 3 export

Patient ID;Note;Outcome
007;chest pain at rest;Yes
7;mild cough today;no
P1;mild cough today;YES
P1;slept well last night;no
P1;one two three four five six seven eight nine ten;no
P2;;no
"""
TEST = "patient id,note,outcome\nP1,slept well last night,no\nP9,short of breath,yes\n"
NAMED = ["--set", "text={note}", "--set", "label=outcome", "--set", "data.unit=patient id"]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "north.csv").write_text(TRAIN)
    (tmp_path / "north-test.csv").write_text(TEST)
    return tmp_path


def test_check_reports_on_a_file_and_its_held_out_one(command, files):
    arguments = ["check", "north.csv", "--test", "north-test.csv", *NAMED, "--max-length", 8]
    code, out, error = command(*arguments, "--json")
    found = json.loads(out)
    assert (code, "line 9: the text is empty" in error) == (2, True)
    assert (found["rows"], found["records"], found["columns"]) == (6, 5, ["Patient ID", "Note", "Outcome"])
    assert found["skipped"][0]["first"] == ["line 9: the text is empty (column 'note')"]
    assert (found["labels"], found["duplicates"], found["conflicting"]) == ({"no": 3, "Yes": 2}, 1, 1)
    assert (found["units"]["count"], found["units"]["rows"]["most"]) == (3, 3)
    assert (found["units_in_both"], found["texts_in_both"], found["test"]["rows"]) == (1, 1, 2)
    assert (found["characters"]["most"], found["cut"]["share_of_records"]) == (48, 0.2)
    assert any("leading zeros" in warning for warning in found["warnings"])

    code, out, _ = command(*arguments, "--set", 'exclude.note=""')
    assert code == 0
    for words in ("separated by ';'", "header is on line 3", "5 usable, 1 left out by rules", "1 units and 1 texts"):
        assert words in out


def test_check_guesses_but_warns_of_an_unset_unit(command, files):
    code, out, _ = command("check", "north.csv", "--test", "north-test.csv")
    assert code == 0
    for words in ('text = "{Note}" (guessed)', "line 9: the text", 'held-out file: 1. Set unit = "Patient ID"'):
        assert words in out
    assert "looks like a patient id" not in command("check", "north.csv", *NAMED)[1]


IDS = ["MRN", "pat_no", "NHS Number", "subjectId", "post_id"]


@pytest.mark.parametrize("name", [*IDS, "patient_age", "inpatient", "subject", "covid"])
def test_which_columns_look_like_a_patients_id(tmp_path, name):
    (tmp_path / "f.csv").write_text(f"{name},text,label\n" + "".join(f"{n // 2},t{n},{n % 2}\n" for n in range(8)))
    assert any("patient id" in warning for warning in silotune.check(tmp_path / "f.csv").warnings) == (name in IDS)


def test_the_checksum_tells_different_records_apart(tmp_path):
    sums = set()
    for row in ("007,NA,no", "7,NA,no", "7,na,no", "7,None,no", "7,,no", "7,NA,yes"):
        (tmp_path / "f.csv").write_text(f"id,text,label\n1,a,yes\n{row}\n")
        sums.add(silotune.check(tmp_path / "f.csv").sha256)
    assert len(sums) == 6


def test_check_reads_a_table_that_fits_no_task_and_fails_on_broken_rows(command, tmp_path):
    (tmp_path / "f.csv").write_text("age,weight\n50,70\n60,80\n")
    code, out, _ = command("check", "f.csv")
    assert (code, "2 rows" in out, "cannot tell which column holds the text" in out) == (0, True, True)
    (tmp_path / "f.csv").write_text("text,label\na,1\nb,0\nc,d,1\n")
    code, _, error = command("check", "f.csv")
    assert (code, "line 4: the row has 3 cells, not 2" in error) == (2, True)


def test_check_prints_no_control_characters(command, tmp_path):
    (tmp_path / "f\x1b[2J.csv").write_text("te\x1b[1mxt,label\na b c,\x1b[31m\nd e f,no\n")
    code, out, _ = command("check", "f\x1b[2J.csv")
    assert (code, "\x1b" in out, "\\x1b[31m" in out) == (0, False, True)


def test_check_of_a_job_counts_with_its_tokenizer_and_without_pytorch(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"), training={"max_length": 10}, validation="public.csv")
    script = "import sys, silotune; print(silotune.check_job(sys.argv[1]).model_dump_json())"
    script += "; assert 'torch' not in sys.modules"
    found = json.loads(subprocess.check_output([sys.executable, "-c", script, job], cwd=Path(__file__).parents[2]))
    assert list(found["files"]) == ["sites.north", "sites.south", "validation"]
    notes = [row["note"] for row in csv.DictReader((tmp_path / "north.csv").read_text().splitlines())]
    lengths = list(map(len, AutoTokenizer.from_pretrained(model_of("bert"))(notes)["input_ids"]))
    assert 0 < found["files"]["sites.north"]["cut"]["share_of_records"] == sum(n > 10 for n in lengths) / len(notes)
    assert not any("patient id" in warning for warning in found["files"]["validation"]["warnings"])


def test_check_of_a_site_file(command, tmp_path, model_of):
    site = jobs.write_hospital(tmp_path, "north", model_of("bert"), datasets={"default": {"size": 1000}})
    code, out, _ = command("check", site)
    assert (code, "[datasets.default]" in out, "`size` is 1,000, far from the 40 units" in out) == (0, True, True)
    assert command("check", site, "--task", "generation")[0] == 2
    assert "can change how the others are read" not in out
    (tmp_path / "notes.tsv").write_text((tmp_path / "notes.csv").read_text().replace(",", "\t"))
    said = command("check", site, "--set", "datasets.default.train=notes.tsv")[1]
    assert "Set `quoted` for this data set in the site file. Until then" in said


def test_check_of_a_job_for_split_learning(tmp_path, model_of):
    jobs.write_notes(tmp_path / "notes.csv")
    data = {"train": "notes.csv", "text": "{note}", "label": "triage"}
    job = {"model": model_of("llama"), "labels": list(jobs.SIGNS), "data": data, "defence": {"mode": "none"}}
    found = silotune.check_job(jobs.write_toml(tmp_path / "job.toml", job, {}))
    assert (found.files["data"].records, found.errors) == (60, [])


def test_init_says_what_it_guessed_and_overwrites_nothing(command, files):
    (files / "South wing.tsv").write_text("mrn\treport\tclass\n1\tsevere chest pain\tyes\n2\tfeels quite well\tno\n")
    code, out, _ = command("init", "north-test.csv", "north.csv", "South wing.tsv")
    assert code == 0
    assert "1 whose 'Note' is empty" in out
    job = silotune.load_job(files / "job.toml")
    north, south = (site.over(job.data) for site in job.sites.values())
    assert (job.labels, job.spec().budgets) == (["no", "Yes"], {"north": 2.0, "south-wing": 2.0})
    assert (north.text, north.label, north.unit, north.exclude) == ("{Note}", "Outcome", "Patient ID", {"Note": [""]})
    assert (south.text, south.label, south.unit, south.exclude) == ("{report}", "class", "mrn", {})
    written = (files / "job.toml").read_text()
    assert 'test = "north-test.csv"' in written
    assert command("init", "north.csv")[0] == 2
    assert (files / "job.toml").read_text() == written
    assert command("init", "north.csv", "--out", "rows.toml", "--set", "unit=")[0] == 0
    assert silotune.load_job(files / "rows.toml").data.unit is None


CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
WORDS = ["chest pain at rest", "mild cough today", "slept well last night", "short of breath now"] * 2
LAYOUTS = {
    "alpaca.json": (
        json.dumps([{"instruction": "Sum up", "input": text, "output": f"{text} {n}"} for n, text in enumerate(WORDS)]),
        {"prompt": "{instruction}\n\n{input}", "response": "{output}"},
    ),
    "chat.jsonl": (json.dumps({"dialogue": CHAT}) + "\n", {"messages": "dialogue"}),
    "prose.txt": ("\n".join(f"{text}, and then {text}" for text in WORDS), {"text": "{text}"}),
    "table.txt": (
        "story;grade\n" + "".join(f"{text} {n};{n % 2}.0\n" for n, text in enumerate(WORDS)),
        {"text": "{story}", "label": "grade", "file_format": "csv"},
    ),
    "flags.csv": (
        "note,fever,cough\n" + "".join(f"{text},{n % 2},{n // 4}\n" for n, text in enumerate(WORDS)),
        {"text": "{note}", "labels": ["fever", "cough"]},
    ),
    "pairs.csv": (
        "premise,hypothesis,label\n" + "".join(f"{text},{text},{n % 2}\n" for n, text in enumerate(WORDS)),
        {"text": "{premise}", "text_pair": "{hypothesis}", "label": "label"},
    ),
    "headless.tsv": (
        "".join(f"{n % 2}\t{'*?'[n % 2] * (n < 4)}\t{text} {n}\n" for n, text in enumerate(WORDS)),
        {"text": "{column_3}", "label": "column_1"},
    ),
    'odd "#.csv': (
        '"the ""note""\n[x]",label\n' + "".join(f'{text},"a\\""{n % 2}"\n' for n, text in enumerate(WORDS)),
        {"text": '{the "note"\n[x]}', "label": "label"},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_init_proposes_a_job_that_passes_every_check_before_a_run(tmp_path, model_of, name):
    content, data = LAYOUTS[name]
    (tmp_path / name).write_text(content)
    result = silotune.init([tmp_path / name], tmp_path / "job.toml", model=model_of("llama"))
    assert tomllib.loads(result.job.read_text())["data"] == data
    assert [site.epsilon for site in silotune.plan(result.job).sites.values()] == [2.0]


def test_init_takes_a_folders_names_as_labels(tmp_path):
    for number, text in enumerate(WORDS):
        (tmp_path / f"notes/{number % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"notes/{number % 2}/{number}.txt").write_text(text)
    job = silotune.load_job(silotune.init([tmp_path / "notes"], tmp_path / "job.toml").job)
    assert (job.labels, job.data.text, job.data.label) == (["0", "1"], "{text}", "folder")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("text,label\na,1\nb,1\n", "needs two labels"), ("text,label\na,1\nb,0\nc,d,1\n", "line 4"), ("", "no rows")],
)
def test_init_writes_no_job_that_would_fail(command, tmp_path, content, cause):
    (tmp_path / "f.csv").write_text(content)
    code, _, error = command("init", "f.csv")
    assert (code, cause in error, (tmp_path / "job.toml").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("files", "sites"),
    [
        ("a/train.csv b/dev.tsv b/train.tsv", [("a", "a/train.csv", None), ("b", "b/train.tsv", "b/dev.tsv")]),
        ("train/n.csv test/n.csv train/s.csv", [("n", "train/n.csv", "test/n.csv"), ("s", "train/s.csv", None)]),
        ("dev/n.csv dev/nTest.csv dev/s.csv", [("n", "dev/n.csv", "dev/nTest.csv"), ("s", "dev/s.csv", None)]),
        ("a/x.csv b/x.csv", [("x", "a/x.csv", None), ("x-2", "b/x.csv", None)]),
        ("d/Held_Out.csv d/notes.csv.gz", [("notes", "d/notes.csv.gz", "d/Held_Out.csv")]),
        ("d/TRAINSET.csv d/validationset.csv", [("d", "d/TRAINSET.csv", "d/validationset.csv")]),
        ("d/ntrain.csv d/ntest.csv d/s.csv", [("n", "d/ntrain.csv", "d/ntest.csv"), ("s", "d/s.csv", None)]),
        ("d/काली.csv d/कोला.csv", [("काली", "d/काली.csv", None), ("कोला", "d/कोला.csv", None)]),
        ("d/latest.csv d/x.csv", [("latest", "d/latest.csv", None), ("x", "d/x.csv", None)]),
    ],
)
def test_files_are_paired_by_name(files, sites):
    assert [(site.name, site.train, site.test) for site in pair_files(files.split())] == sites


def test_of_several_held_out_files_the_test_file_stays_unopened():
    (site,) = pair_files(["d/X-TrainingSet.csv", "d/X-TestSet-1-chat.csv", "d/X-ValidationSet.csv"])
    assert (site.test, site.unused) == ("d/X-ValidationSet.csv", ("d/X-TestSet-1-chat.csv",))


def test_app_writes_a_lone_pyproject_that_flower_accepts(command, tmp_path, model_of, monkeypatch):
    jobs.write_job(tmp_path, model_of("bert"))
    assert command("app", "job.toml", "--out", "app", "--set", "sites.north.train=gone.csv")[0] == 2
    assert not (tmp_path / "app").exists()
    monkeypatch.setitem(sys.modules, "ray", None)
    code, out, _ = command("app", "job.toml", "--out", "app", "--set", "data.text={note}; {note}")
    assert (code, "pip install 'silotune[simulation]'" in out) == (0, True)
    assert [path.name for path in (tmp_path / "app").iterdir()] == ["pyproject.toml"]
    config = load_and_validate(tmp_path / "app/pyproject.toml", check_module=False)[0]["tool"]["flwr"]["app"]["config"]
    assert (config["job"], config["out"]) == (str(tmp_path / "job.toml"), str(tmp_path / "app/run"))
    assert json.loads(config["set"]) == ["data.text={note}; {note}"]
    assert command("app", "job.toml", "--out", "app")[0] == 2


def test_predictions_in_a_csv_file_are_no_formulas(tmp_path):
    predictions.write([Prediction(1, text='=HYPERLINK("x")', stopped=True)], tmp_path / "answers.csv")
    predictions.write([Prediction(1, ("+ve",), {"+ve": 0.75, "-ve": 0.25})], tmp_path / "classes.csv")
    assert (tmp_path / "answers.csv").read_text().splitlines()[1] == '1,"\'=HYPERLINK(""x"")",True'
    assert (tmp_path / "classes.csv").read_text().splitlines() == ["row,prediction,p(+ve),p(-ve)", "1,'+ve,0.75,0.25"]


def test_the_example_goes_from_files_to_a_model(tmp_path, model_of):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/files_to_model.py")
    for name in ("north", "south"):
        jobs.write_notes(tmp_path / f"{name}.csv")
    files = [tmp_path / "north.csv", tmp_path / "south.csv"]
    model = example["train"](files, tmp_path / "out", model=model_of("bert"), rounds=1)
    assert json.loads((model / "config.json").read_text())["id2label"] == {"0": "routine", "1": "urgent"}
    summary = json.loads((tmp_path / "out/run/summary.json").read_text())
    assert [site["privacy"]["unit"] for site in summary["sites"].values()] == ["patient", "patient"]


def test_the_server_in_the_docs_scores_as_predict_does(tmp_path, model_of, monkeypatch):
    run = silotune.run(jobs.write_job(tmp_path, model_of("bert"), ["north"], rounds=1), out=tmp_path / "run").folder
    silotune.export(run, tmp_path / "model", merged=True)
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    (tmp_path / "serve.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    long_note = "severe chest pain " * 200
    served = asyncio.run(runpy.run_path("serve.py")["scores"](long_note))
    assert served == pytest.approx(silotune.predict(run, [long_note])[0].probabilities, abs=1e-4)
