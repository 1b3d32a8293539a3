"""The manual's commands. All are parsed, and those that need no federation and no public data set are run."""

import csv
import json
import random
import shutil

import openpyxl
import pytest
import typer

import silotune
from silotune.cli.main import cli
from tests import jobs
from tests.data import fhir
from tests.docs.pages import MODEL, PAGES, ROOT, blocks, commands
from tests.tasks import files

ALL = [(page.name, words) for page in PAGES for words in commands(page.name)]
ON_PUBLIC_DATA = {"results.md", "audit-results.md", "split-results.md"}


def needs_a_site(words):
    return (
        words[0] in ("site", "federation")
        or "--federation" in words
        or "site.toml" in words
        or any("/RUN" in w for w in words)
    )


def needs_more(words):
    """A server of its own, or a public data set."""
    return needs_a_site(words) or words[0] == "split" or any("DATA" in word for word in words)


LOCAL = sorted({page for page, words in ALL if not needs_more(words)} - ON_PUBLIC_DATA - {"tutorial.md"})


@pytest.mark.parametrize(("page", "words"), ALL, ids=[f"{page}: {' '.join(words[:2])}" for page, words in ALL])
def test_a_command_and_its_options_exist_and_its_recipe_loads(page, words):
    found, rest = typer.main.get_command(cli), list(words)
    while hasattr(found, "commands"):
        found = found.commands[rest.pop(0)]
    given = found.make_context("silotune", rest).params
    if str(given.get("job")).startswith("recipes/") and words[0] != "split":
        assert silotune.load_job(ROOT / given["job"], ROOT, given["overrides"] or ()).model


def rows(name, patients):
    chance = random.Random(name)
    for number in range(patients):
        outcome = chance.choice(["no", "yes"])
        words = chance.choices(jobs.SIGNS["urgent" if outcome == "yes" else "routine"], k=4) + chance.choices(
            jobs.FILLER, k=9
        )
        yield [f"{name}-{number}", " ".join(words), outcome, chance.choice("FM")]


def write_table(path, table):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(table)


def write_files(folder):
    """Those that the manual names."""
    for name in ("north", "north-test", "south", "south-test", "new"):
        for ending in ("csv", "xlsx"):
            write_table(folder / f"{name}.{ending}", [["patient_id", "note", "outcome", "sex"], *rows(name, 120)])
    people = list(enumerate(rows("p", 60)))
    write_table(
        folder / "NOTE.csv", [["note_id", "person_id", "note_text"], *([n, 900 + n, row[1]] for n, row in people)]
    )
    cohort = ([1, 900 + n, "2026-01-01"] for n, row in people if row[2] == "yes")
    write_table(folder / "cohort.csv", [["cohort_definition_id", "subject_id", "cohort_start_date"], *cohort])
    (folder / "notes").mkdir()
    for number, row in people:
        (folder / f"notes/n{number}.txt").write_text(row[1])
    write_table(
        folder / "outcomes.xlsx", [["document", "mrn", "outcome"], *([f"n{n}", row[0], row[2]] for n, row in people)]
    )
    notes = (fhir.note(n, f"Patient/p{n}", fhir.attachment(row[1])) for n, row in people)
    fhir.write(folder / "export/DocumentReference.ndjson", notes)
    found = (fhir.condition(n, f"Patient/p{n}", {"yes": "44054006", "no": "38341003"}[row[2]], n) for n, row in people)
    fhir.write(folder / "export/Condition.ndjson", found)


@pytest.mark.docs
@pytest.mark.parametrize("page", LOCAL)
def test_a_pages_commands_run_in_order(page, command, tmp_path, model_of):
    """A tiny model stands in the default's place, and there is a job and its run wherever a page assumes them."""
    shutil.copytree(model_of("bert"), tmp_path / MODEL)
    write_files(tmp_path)
    job = tmp_path / "job.toml"
    job.write_text(blocks("jobs.md", "toml")[0])
    if page == "tasks.md":
        files.write_job(tmp_path, MODEL, "entities", data={"text": "{text}"})
        for file in tmp_path.glob("*.jsonl"):
            file.write_text(file.read_text().replace('"note":', '"text":'))
    for words in (words for words in commands(page) if not needs_more(words)):
        if words[0] == "init":
            job.unlink()
        if "runs/job" in words and not (tmp_path / "runs/job").exists():
            silotune.run(job)
        code, output, error = command(*words)
        # So few made-up patients cannot pass a strict gate.
        assert code == 0 or ("--max-auc" in words and "The gate is inconclusive" in error), (words, error)
        assert output or error
    if page == "jobs.md":
        example = blocks("formats.md", "python")[0]
        exec(example, {"open": lambda path: (tmp_path / path).open(), "print": (said := {}).__setitem__})
        assert (
            said["south"]
            == json.loads((tmp_path / "runs/job/summary.json").read_text())["sites"]["south"]["privacy"]["statement"]
        )
