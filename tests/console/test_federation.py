"""A privacy officer's whole day, in a real browser, at a site of a real federation."""

import re
import signal
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

from silotune import RunError
from silotune.console.accounts import Accounts
from silotune.console.store import Store
from tests.browser import chromium
from tests.console.rig import PASSWORD, Person, approve_at, sign_in
from tests.deploy.cluster import NGINX, Cluster, free_port, until

pytestmark = pytest.mark.skipif(NGINX is None, reason="no nginx")

PATIENCE = 240_000
expect.set_options(timeout=PATIENCE)


def press(page, name):
    """By keyboard: Tab until the link or button has the focus, and then Enter."""
    target = page.get_by_role("link", name=name).or_(page.get_by_role("button", name=name, disabled=False)).first
    expect(target).to_be_visible()
    for _ in range(60):
        if target.evaluate("element => element === document.activeElement"):
            with page.expect_navigation():
                return page.keyboard.press("Enter")
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {name}.")


def decide(page, purpose, button, reason):
    press(page, "Requests")
    press(page, purpose)
    if button.startswith("Approve"):
        press(page, "Run the trial")
        expect(page.locator("#trial")).to_contain_text("60 of 60 are usable")
    page.get_by_label("Your reason").fill(reason)
    press(page, button)


@pytest.mark.faults
def test_from_a_request_to_a_printed_record(tmp_path, model_of):
    url = f"http://127.0.0.1:{free_port()}"
    with Cluster(tmp_path, model_of("bert")) as cluster, chromium() as browser:
        site = cluster.add_site("north", "policy.approval=manual", f'console.listen="{url.removeprefix("http://")}"')
        Accounts(Store(site.site, site.folder)).add("officer", "decide", PASSWORD)
        page, federation, main = browser.new_page(), cluster.federation, "main"
        page.set_default_timeout(PATIENCE)

        def start():
            before = cluster.log("north").count("The console of north") if (tmp_path / "north.log").exists() else 0
            cluster.start("north")
            until(lambda: cluster.log("north").count("The console of north") > before)

        start()
        sign_in(page, url, "officer")
        expect(page.locator(main)).to_contain_text("Nothing is waiting")

        unwanted = federation.submit(cluster.job(purpose="Marketing"))
        decide(page, "Marketing", "Reject", "It is not care")
        with pytest.raises(RunError, match="has rejected the job"):
            federation.follow(unwanted)

        run = federation.submit(cluster.job(purpose="Triage", requester="Research office", rounds=12))
        decide(page, "Triage", "Approve one run", "The committee agreed")
        expect(page.get_by_role("status").first).to_have_text("You approved the job, for one run.")
        press(page, "Runs")
        page.get_by_label("Your reason").fill("An incident")
        # The server is held still in mid-run, so that the pause cannot come too late on a fast machine.
        until(lambda: cluster.steps_charged("north"))
        server = cluster.child("coordinator", "flwr-serverapp")
        server.suspend()
        expect(page.locator("#connection")).to_contain_text("Online")
        expect(page.locator("#runs")).to_contain_text(re.compile(r"Round \d+ of 12.*Under way", re.DOTALL))
        press(page, "Pause")
        server.resume()
        with pytest.raises(RunError, match="paused"):
            federation.follow(run)
        press(page, "Budget")
        before = page.locator(".headline strong").inner_text()
        assert 0 < cluster.steps_charged("north") < 24

        cluster.stop("north")
        expect(page.get_by_role("alert")).to_contain_text("The console is not answering")
        start()
        press(page, "Runs")
        expect(page.locator("#pause")).to_contain_text(re.compile("Paused by officer.*An incident", re.DOTALL))
        page.get_by_label("Your reason").fill("It is over")
        press(page, "Answer again")
        press(page, "Budget")
        expect(page.locator(".headline strong")).to_have_text(before)
        federation.resume(run)
        federation.follow(run)
        left = 1 - site.ledger().populations["patients"].used
        assert (cluster.steps_charged("north"), left < float(before.rstrip("%")) / 100) == (24, True)
        expect(page.locator(".headline strong")).to_have_text(f"{left:.1%}")

        press(page, "Runs")
        press(page, "See the model")
        for button, stage, finding in (("Evaluate", "evaluate", "trained only here"), ("Audit", "audit", "epsilon 2")):
            press(page, button)
            expect(page.locator(f"#{stage}")).to_contain_text("Loading the model")
            expect(page.locator(f"#{stage}")).to_contain_text(re.compile(f"{finding}.*This was measured", re.DOTALL))

        press(page, "Requests")
        press(page, "Triage")
        press(page, "Record to print")
        expect(page.locator(main)).to_contain_text(re.compile("The committee agreed.*Research office", re.DOTALL))
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format="Letter"))) == 1
        press(page, "What left")
        expect(page.locator(main)).to_contain_text("The log is intact")
    made = [(line.rule, line.signature.who) for line in site.log()[0] if line.signature]
    assert made == [(action, "officer") for action in ("rejected", "approved", "paused", "unpaused")]


@pytest.mark.docs
def test_the_demo_waits_for_three_approvals_and_leaves_nothing_running(tmp_path, model_of):
    overrides = ["--set", f"model={model_of('bert')}", "--set", "rounds=5"]
    command = [sys.executable, "-m", "silotune", "demo", "--federation", *overrides]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = read_until(demo, "Sign in as") + read_until(demo, "waiting for approval")
            for url in re.findall(r"http://127\.0\.0\.1:\d+", said):
                approve_at(Person(url), re.search(r"the password (\w+)", said)[1])
            assert "Adapter: " in read_until(demo, "The consoles stay open")
            started = psutil.Process(demo.pid).children(recursive=True)
            listening = [c for each in started for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
            assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Nothing is left running" in demo.stdout.read()
    assert (demo.returncode, len(started) >= 12, psutil.wait_procs(started, 5)[1]) == (0, True, [])


def read_until(process, words):
    said = ""
    while words not in said:
        line = process.stdout.readline()
        assert line, said
        said += line
    return said


def test_the_demo_names_nginx_where_that_is_missing(command, monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    code, _, error = command("demo", "--federation")
    assert (code, "apt-get install nginx-light" in error, list(tmp_path.iterdir())) == (2, True, [])
