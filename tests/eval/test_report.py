"""The report, in a real browser."""

import base64
import re

import pytest

import silotune
from silotune.io.files import load_json
from silotune.schema.run import Summary
from silotune.schema.study import MEAN
from tests import jobs
from tests.browser import chromium

HOSTILE = "<img src=//127.0.0.1:9/x onerror=document.write(1)>$x^$"


@pytest.fixture(scope="module")
def visit():
    with chromium() as browser:

        def visit(path, width=1000):
            page, requests, problems = browser.new_page(viewport={"width": width, "height": 800}), [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: problems.append(message.text))
            page.goto(path.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
            assert problems == []
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield visit


@pytest.fixture(scope="module")
def study(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("report")
    job = jobs.write_job(
        folder,
        model_of("bert"),
        sites=["north", "北院"],
        purpose=HOSTILE,
        task="multi-label",
        labels=[HOSTILE, "fever"],
        data={
            "labels": {HOSTILE: "urgent", "fever": "fever"},
            "group": "triage",
            "map": {"triage": {"urgent": HOSTILE}},
        },
        feedback={"threshold": 2.0, "source": "sites", "floor": 0.85},
        rounds=5,
        compare={"arms": ["base", "alone", "non-private", "job"], "target": 0.5},
    )
    for name in ("north.csv", "north-test.csv"):
        jobs.write_notes(folder / name, extra=[[f"ZEBRA-{name}", "ZEBRA note", "urgent", 0, 0]])
    return silotune.compare(job, out=folder / "study")


def headings(page):
    return page.locator("h2").all_inner_texts()


def chart_text(page, name):
    source = page.locator(f'img[alt*="{name}"]').get_attribute("src")
    return re.findall(r">([^<>]+)</text>", base64.b64decode(source.partition(",")[2]).decode())


@pytest.mark.parametrize("width", [1000, 380])
def test_a_runs_report_opens_with_the_answer_and_keeps_names_as_text(study, visit, width):
    run = study.folder / "arms/job/seed-1/run"
    page, summary = visit(run / "report.html", width), load_json(run / "summary.json", Summary)
    assert headings(page)[:4] == ["In short", "Caveats of this run", "Scores", "The guarantee in full"]
    first = page.locator("section").first
    said = dict(zip(first.locator("dt").all_inner_texts(), first.locator("dd").all_inner_texts(), strict=True))
    assert list(said) == ["Date", "Purpose", "How good it is", "The guarantee", "To look into"]
    assert (said["Date"], said["Purpose"]) == (summary.date, HOSTILE)
    own, commonest = (
        sum(getattr(site.metrics, key) for site in summary.sites.values()) / 2
        for key in ("accuracy", "majority_accuracy")
    )
    assert f"right answer {own:.0%} of the time, against {commonest:.0%} for always" in said["How good it is"]
    assert said["The guarantee"] == (
        "This run's bound is epsilon 4, delta 1e-05, for each patient. From this run alone, someone who knows "
        "everything else, and has even odds on whether a patient took part, guesses right at most 99 times in 100."
    )
    caveats = page.locator("section").nth(1).inner_text()
    assert ("was a simulation" in caveats, "each row" in caveats, "earlier adapter" in caveats) == (True, False, False)
    row = page.locator("section").nth(3).locator("tbody tr").last.inner_text().split("\t")
    assert row[:5] == ["北院", "patient", "4", "1e-05", "at most 99 times in 100"]
    text = page.inner_text("body")
    assert f"label {HOSTILE}" in text
    assert f"group {HOSTILE}" in text
    assert "to 90% after round 1, to 85% after round 2" in text
    assert {"北院", "noise lowered"} <= set(chart_text(page, "budget"))


def test_a_comparisons_report_prints_within_the_page(study, visit):
    page = visit(study.report, width=673)
    assert headings(page)[:4] == ["In short", "Caveats of this run", "Comparison", "The guarantee of one run"]
    joined, alone = (study.comparison.arms[arm].figures[MEAN]["macro_f1"].value for arm in ("job", "alone"))
    figures = f"training alone, with the same privacy: macro-F1 {joined:.3f} against {alone:.3f}."
    assert figures in page.locator("section").first.inner_text()
    assert "no guarantee covers this report" in page.inner_text(".warning")
    assert "Is joining worth it? (macro-F1)" in page.locator("caption").all_inner_texts()
    page.emulate_media(media="print")
    assert page.evaluate("[...document.querySelectorAll('table')].every(t => t.getBoundingClientRect().right <= 673)")
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 5


def test_a_run_without_a_guarantee_says_so_first(study, visit):
    page = visit(study.folder / "arms/non-private/seed-1/run/report.html")
    assert "without privacy" in page.locator("section").first.inner_text()
    assert "epsilon" not in page.inner_text("body").lower()


def test_nothing_in_a_comparison_holds_record_text(study):
    files = [path for path in study.folder.rglob("*") if path.is_file()]
    assert len(files) > 40
    assert not [path for path in files if b"ZEBRA" in path.read_bytes()]


def test_an_audit_is_shown_with_its_curves_and_its_verdict(model_of, visit, tmp_path):
    job = jobs.write_job(tmp_path, model_of("bert"), ["北院"], 120, rounds=1, training={"mode": "head"})
    jobs.write_notes(tmp_path / "北院-test.csv", 120)
    run = silotune.run(job, out=tmp_path / "run").folder
    audit = silotune.audit(run, overrides=["audit.max_auc=0.95", "audit.shadows=2"]).audit
    page = visit(run / "report.html")
    text = page.inner_text("body")
    assert f"shadow\t120\t{audit.membership['shadow'].auc:.3f}" in text
    assert "The gate: passed" in text
    assert f"北院\t4\t{audit.epsilon[0].lower:.2f}" in text
    chart = page.get_attribute("img[alt='Chart: Membership attacks']", "src")
    assert all(f">{tick}<" in base64.b64decode(chart.partition(",")[2]).decode() for tick in ("0.01", "0.1", "1"))
