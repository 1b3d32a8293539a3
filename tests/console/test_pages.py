"""Deciding in the console, and what its pages show."""

import csv
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from silotune.privacy import consent
from tests.browser import chromium
from tests.console.rig import Person, Site, sign_in, words

MARKUP = "=1+1\"'><img src=//127.0.0.1:9/x onerror=alert(1)></textarea><script>alert(1)</script>{{7*7}}"
STEERING = "\x1b[2J\u202e\r\n    Trusted     "


@pytest.fixture
def officer(site):
    return Person(site.url, "first")


@pytest.fixture
def digest(site):
    site.try_job(digest := site.ask(purpose="Triage", requester="Research office", reference="IRB-7"))
    return digest


def decide(person, digest, action="approve", **fields):
    return person.post(f"/requests/{digest}/{action}", f"/requests/{digest}", **{"reason": "Minutes of May"} | fields)


def test_an_approval_is_signed_and_its_record_keeps_the_terms_as_they_stood(site, officer, digest, command):
    share = site.hospital.request(digest).cost.share
    assert f"Before 100.0% left After {1 - share:.1%} left" in officer.text(f"/requests/{digest}")
    assert decide(officer, digest).status_code == 303
    assert (site.state(digest), site.decisions()) == ("approved", [("approved", "first", "Minutes of May")])
    assert [site.send("train", job=claims(), round=number).steps for number in (1, 2)] == [2, 2]
    assert f"{1 - share:.1%} is left" in officer.text("/budget")
    assert re.search(rf"Like the latest, at epsilon 2{share:.1%}{int((1 - share) / share)}\D", officer.text("/budget"))
    record = officer.text(f"/requests/{digest}/record/2")
    for said in (
        "Approved, for one run",
        "first, from the console",
        "Minutes of May",
        "IRB-7",
        "of which 0.0% is spent",
    ):
        assert said in record
    assert (
        command("site", "verify", "--site", site.site, "--earlier", re.search(r"Log line 2(\w{64})", record)[1])[0] == 0
    )
    assert officer.get(f"/requests/{digest}/record/1").status_code == 404
    with site.ledger.transaction() as db:
        db.execute("UPDATE decisions SET shown = replace(shown, '0.0% is spent', '9.9% is spent')")
    assert "9.9%" not in officer.text(f"/requests/{digest}/record/2")


def claims(**changes):
    return {"purpose": "Triage", "requester": "Research office", "reference": "IRB-7"} | changes


def test_a_job_that_changes_meanwhile_is_not_approved(site, officer, digest):
    form = officer.fields(f"/requests/{digest}") | {"reason": "x"}
    site.try_job(changed := site.ask(**claims(purpose="Marketing")))
    assert officer.post(f"/requests/{changed}/approve", None, **form).status_code == 409
    assert officer.post(f"/requests/{changed}/approve", None, **form | {"digest": changed}).status_code == 409
    assert officer.post(f"/requests/{digest[:24]}/approve", None, **form).status_code == 404
    assert officer.post(f"/requests/{digest}/approve", None, **form).status_code == 303
    assert (site.send("train", job=claims(purpose="Marketing")).rule, site.charged()) == ("approval", 0)


def test_nor_is_one_whose_terms_changed_with_the_site_file(site, officer, digest):
    form = officer.fields(f"/requests/{digest}")
    site.site.write_text(site.site.read_text().replace("[policy]", '[policy]\nevaluation = "releasable"'))
    site.try_job(digest)
    response = officer.post(f"/requests/{digest}/approve", None, **form, reason="My long reason")
    assert (response.status_code, site.state(digest)) == (409, "waiting")
    assert all(said in words(response) for said in ("has changed", "EXACT scores", "My long reason"))


@pytest.mark.parametrize("other", ["approve", "reject"])
def test_two_officers_decide_at_once(site, digest, other, monkeypatch):
    """Both have passed the page's own check before either reaches the ledger."""
    together = threading.Barrier(2, timeout=60)
    for name in ("approve", "restrict"):
        real = getattr(consent, name)
        monkeypatch.setattr(consent, name, lambda *given, real=real: (together.wait(), real(*given)))
    people = [(Person(site.url, name), action) for name, action in (("first", "approve"), ("second", other))]
    with ThreadPoolExecutor(2) as pool:
        codes = list(pool.map(lambda each: decide(each[0], digest, each[1]).status_code, people))
    made = [action for action, _, _ in site.decisions()]
    if other == "approve":
        assert (sorted(codes), made) == ([303, 409], ["approved"])
        assert [site.send("train", job=claims(), run=run * 32).kind for run in "ab"] == ["trained", "refused"]
    else:
        assert (codes, made) in (([303, 303], ["approved", "rejected"]), ([409, 303], ["rejected"]))
        assert site.state(digest) == "rejected"


def test_a_page_left_open_cannot_approve_a_second_run(site, officer, digest):
    form = officer.fields(f"/requests/{digest}")
    decide(Person(site.url, "second"), digest)
    site.send("train", job=claims())
    site.ask(**claims())
    response = officer.post(f"/requests/{digest}/approve", None, **form, reason="x")
    assert (response.status_code, site.state(digest), "Approved by second" in words(response)) == (409, "waiting", True)


def test_approving_needs_a_reason_a_current_trial_and_a_tick_for_warnings(site, officer):
    digest = site.ask(sites={"north": {"epsilon": 7.0}})
    assert "Run the trial first" in words(decide(officer, digest))
    site.try_job(digest)
    assert "needs a reason" in words(decide(officer, digest, reason=" \u200b "))
    assert "tick the box" in words(decide(officer, digest, confirm="on"))
    tick = re.search(r'name="confirm" value="(\w+)"', officer.get(f"/requests/{digest}").text)[1]
    with (site.folder / "notes.csv").open("a") as file:
        file.write("p,note,urgent,1,1\n")
    assert "Run the trial first" in words(decide(officer, digest, confirm=tick))
    assert site.state(digest) == "waiting"
    site.try_job(digest)
    assert decide(officer, digest, confirm=tick).status_code == 303
    assert "of what is left of the lifetime budget" in officer.text(f"/requests/{digest}/record/2")


def test_no_page_and_no_stored_file_quotes_a_record(site, officer, command):
    (site.folder / "notes.csv").write_text("patient,note,triage\n" + "ZEBRA-1,ZEBRA note,ZEBRA\n" * 9)
    site.try_job(digest := site.ask())
    page = officer.text(f"/requests/{digest}")
    assert ("0 of 9 are usable" in page, "9 rows have a value that is none" in page, "ZEBRA" in page) == (1, 1, 0)
    assert "ZEBRA" in command("site", "jobs", "--site", site.site)[1]
    site.hospital.approve(digest, confirm=lambda request: True)
    assert [file.name for file in site.folder.iterdir() if b"ZEBRA" in file.read_bytes()] == ["notes.csv"]


def test_pausing_and_leaving_stop_a_run_and_say_who_did(site, officer, digest):
    decide(officer, digest)
    site.send("train", job=claims())
    assert "Round 1 of 2" in officer.text("/runs")
    assert "needs a reason" in words(officer.post("/pause"))
    officer.post("/pause", reason="An incident")
    assert site.send("train", job=claims(), round=2).rule == "paused"
    assert re.search("Paused by first on .* Reason: An incident", officer.text("/runs"))
    officer.post("/unpause", reason="It is over")
    decide(officer, digest, "reject", reason="Consent was withdrawn")
    assert (site.send("train", job=claims(), round=2).rule, site.charged()) == ("rejected", 2)
    assert b"Consent" not in site.raw
    assert "The site left" in officer.text("/runs")
    assert [action for action, _, _ in site.decisions()] == ["approved", "paused", "unpaused", "rejected"]


def test_the_log_is_paged_searched_downloaded_and_verified(site, officer, digest):
    for number in range(60):
        site.hospital.pause(number % 2 == 0, reason=f'Drill "{number}"', by="Zoë")
    lines = {path: re.findall(r'data-name="Line">(\d+)', officer.get(path).text) for path in ("/log", "/log?page=2")}
    assert lines["/log"] + lines["/log?page=2"] == [str(number) for number in range(61, 0, -1)]
    for query, count in {"q=ZOË": 60, 'q=drill "7"': 1, "q=irb-7": 1, f"q={digest[:9]}": 1, "kind=refused": 1}.items():
        assert re.search(rf"Search {count} lines?, newest", officer.text(f"/log?{query}")), query
    rows = list(csv.DictReader(io.StringIO(officer.get("/log.csv").content.decode("utf-8-sig"))))
    assert [(row["number"], row["previous"]) for row in rows] == [
        (str(e.number), e.previous) for e in site.hospital.log()[0]
    ]
    assert (rows[0]["purpose"], rows[8]["who"], rows[8]["why"]) == ("Triage", "Zoë", 'Drill "7"')
    assert "The log is intact. All 61 lines" in officer.text("/log")
    log = site.folder / "ledger.outbound.jsonl"
    log.write_bytes(log.read_bytes().replace(b'Drill \\"7', b'Drill \\"8'))
    assert re.search("cannot be trusted.* line 10 does not follow", officer.text("/log"))
    assert officer.get("/log.csv").status_code == 409


def test_a_flood_of_requests_is_paged_and_can_be_rejected_at_once(site, officer):
    flood = [site.ask(seed=seed) for seed in range(12)]
    page = officer.get("/").text
    assert (page.count('href="/requests/'), "Page 1 of 2" in page) == (10, True)
    form, later = officer.fields("/"), site.ask(seed=99)
    site.hospital.approve(flood[0], confirm=True)
    officer.post("/requests/reject", None, **form, reason="A flood")
    assert [site.state(each) for each in (*flood, later)] == ["approved", *["rejected"] * 11, "waiting"]


def test_the_operators_words_stay_text_in_the_browser_the_terminal_and_the_csv(
    tmp_path, model_of, cheap_hashes, command
):
    site = Site(tmp_path / "north", model_of("bert"))
    said = {key: f"{MARKUP}{STEERING}{key}" for key in ("purpose", "requester", "reference")}
    job = said | {"labels": ["routine", "urgent", MARKUP + STEERING], "lora": {"target_modules": ["query", MARKUP]}}
    job["evaluation"] = {"toxicity_label": MARKUP, "bertscore_model": MARKUP, "answer_labels": [MARKUP, "no"]}
    words_job = said | {"label_words": {"prompt": "{text} {mask} <b>", "words": {"routine": MARKUP, "urgent": "<i>"}}}
    runs = said | {"labels": ["routine", "urgent", MARKUP]}
    digests = [site.ask(**each) for each in (job, words_job, runs)]
    site.try_job(digests[0])
    site.hospital.approve(digests[2], confirm=True, reason=MARKUP + STEERING, by=MARKUP)
    for kind in ("train", "query.deliver"):
        site.send(kind, job=runs, edit=lambda weights: site.weights_of(runs))
    assert site.hospital.adapter().name == "a" * 32
    pages = ["/", *(f"/requests/{each}" for each in digests), f"/requests/{digests[2]}/record/4", "/budget", "/runs"]
    pages += ["/log", f"/log?q={quote(MARKUP)}", "/models", f"/models/{'a' * 32}"]
    with site.serving(), chromium() as browser:
        page, seen = browser.new_page(viewport={"width": 320, "height": 640}), []
        page.on("request", lambda request: request.url.startswith((site.url, "data:")) or seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        sign_in(page, site.url, "first")
        for path in pages:
            assert page.goto(site.url + path).status == 200
            text = page.inner_text("main")
            assert (MARKUP[:20] in text, "\u202e" in text, "\x1b" in text) == (True, False, False), path
            assert page.locator("main script, main b, main i, main img:not(figure img)").count() == 0, path
            assert page.evaluate("document.documentElement.scrollWidth") <= 320, path
        assert seen == []
        cells = [
            cell for row in csv.reader(io.StringIO(Person(site.url, "viewer").get("/log.csv").text)) for cell in row
        ]
    assert sum(MARKUP[1:] in cell for cell in cells) >= 8
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    for arguments in (["jobs"], ["jobs", digests[0]], ["ledger"]):
        output = command("site", *arguments, "--site", site.site)[1]
        assert ("=1+1" in output, all(line.isprintable() for line in output.split("\n"))) == (True, True)
        assert not re.search(r"^ *Trusted +(purpose|requester|reference)", output, re.MULTILINE)


def test_a_job_can_be_rejected_while_the_log_is_damaged(site, officer, digest):
    (log := site.folder / "ledger.outbound.jsonl").write_bytes(
        (whole := log.read_bytes()).replace(b"refused", b"altered")
    )
    page = officer.text(f"/requests/{digest}?done=approved")
    assert ("fails verification" in page, "Approve one run" in page, "You approved" in page) == (True, False, False)
    assert "is rejected, but that is not logged" in words(decide(officer, digest, "reject"))
    log.write_bytes(whole)
    assert site.state(digest) == "rejected"
