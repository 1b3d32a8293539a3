"""Who can reach the console, and what they can do there."""

import io
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from silotune import Hospital
from silotune.console import accounts
from silotune.console.pages import budget, log, models, requests, runs
from silotune.deploy.certificates import CERTIFICATE, KEY, Authority
from tests import jobs
from tests.console.rig import PASSWORD, Person, Site, words
from tests.deploy.cluster import free_port, until

ROUTES = [
    (method, route.path)
    for page in (budget, log, models, requests, runs)
    for route in page.router.routes
    for method in route.methods
]


def paths(method, digest):
    """Every route that there is, so that a new one cannot be left out."""
    values = {"digest": digest, "run": "a" * 32, "line": 1, "kind": "audit"}
    found = [path.format(**values) for each, path in ROUTES if each == method]
    assert len(found) >= 8
    return found


@pytest.fixture
def digest(site):
    site.try_job(digest := site.ask(purpose="ZEBRA"))
    return digest


def assert_untouched(site, digest):
    assert (site.state(digest), site.decisions(), site.hospital.ledger().paused) == ("waiting", [], False)
    assert site.app.state.services.tasks.latest("trial", digest) is None


def test_without_a_session_nothing_is_shown_or_done(site, digest):
    stranger, form = Person(site.url), Person(site.url, "first").fields(f"/requests/{digest}")
    stranger.client.cookies.set(site.app.state.services.cookie, "made-up")
    for path in paths("GET", digest):
        response = stranger.get(path)
        assert (response.status_code, response.headers["location"][:8], response.text) == (303, "/sign-in", "")
    for path in paths("POST", digest):
        response = stranger.post(path, None, **form, reason="x", digests=digest)
        assert (response.status_code, "ZEBRA" in response.text) == (401, False)
    assert_untouched(site, digest)


def test_a_viewer_reads_everything_and_decides_nothing(site, digest):
    viewer, shown = Person(site.url, "viewer"), Person(site.url, "first").fields(f"/requests/{digest}")["shown"]
    page = viewer.text(f"/requests/{digest}")
    assert ("ZEBRA" in page, "Approve one run" in page) == (True, False)
    for path in paths("POST", digest):
        response = viewer.post(path, digest=digest, shown=shown, reason="x", digests=digest)
        assert (response.status_code, "may look, but not decide" in response.text) == (403, True)
    assert_untouched(site, digest)


@pytest.mark.parametrize("forgery", ["no token", "another's token", "another origin", "another port", "no origin"])
def test_a_forged_request_does_nothing(site, digest, forgery):
    officer, page = Person(site.url, "first"), f"/requests/{digest}"
    form = officer.fields(page) | {"reason": "x", "digests": digest}
    if "token" in forgery:
        form["csrf"] = "" if forgery == "no token" else Person(site.url, "second").fields(page)["csrf"]
    elif forgery == "no origin":
        del officer.client.headers["Origin"]
    else:
        officer.client.headers["Origin"] = "http://127.0.0.1:1" if "port" in forgery else "http://forger.example"
    assert {officer.post(path, None, **form).status_code for path in [*paths("POST", digest), "/sign-out"]} == {403}
    assert officer.sign_in("first").status_code == (303 if "token" in forgery else 403)
    assert_untouched(site, digest)


@pytest.mark.parametrize(
    "host", ["rebound.example", "127.0.0.1.rebound.example:80", "localhost@rebound.example", "[::2]"]
)
def test_a_foreign_host_gets_nothing_even_with_a_session(site, digest, host):
    officer = Person(site.url, "first")
    form, headers = officer.fields(f"/requests/{digest}"), {"Host": host, "Origin": f"http://{host}"}
    for path in (*paths("GET", digest), "/sign-in", "/static/console.css"):
        assert officer.get(path, headers=headers).status_code == 400
    assert officer.post(f"/requests/{digest}/approve", None, headers, **form, reason="x").status_code == 400
    assert officer.get("/", headers={"Host": "LOCALHOST:9"}).status_code == 200
    assert_untouched(site, digest)


def test_every_answer_has_the_strict_policy_and_the_cookie_is_guarded(site):
    person = Person(site.url)
    cookie = person.sign_in("FIRST").headers["set-cookie"].lower()
    assert ("httponly" in cookie, "samesite=strict" in cookie) == (True, True)
    for path, status in {"/": 200, "/docs": 404, "/openapi.json": 404, "/log?page=0": 404, "/static/x": 404}.items():
        response = person.get(path)
        policy = response.headers["content-security-policy"]
        assert (response.status_code, response.headers["cache-control"]) == (status, "no-store")
        assert ("default-src 'none'" in policy, "frame-ancestors 'none'" in policy, "unsafe" in policy) == (1, 1, 0)
    assert person.post("/pause", reason="x" * 40_000).status_code == 413


@pytest.mark.parametrize(("wanted", "led_to"), [("/budget", "/budget"), ("//other.example", "/"), ("/\\other", "/")])
def test_signing_in_leads_only_to_the_consoles_own_pages(site, wanted, led_to):
    data = {"name": "first", "password": PASSWORD}
    assert Person(site.url).client.post("/sign-in", params={"next": wanted}, data=data).headers["location"] == led_to


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        ahead = 0

        def time(self):
            return time.time() + self.ahead

    monkeypatch.setattr(accounts, "time", fake := Clock())
    return fake


def test_a_session_ends_when_idle_though_its_page_refreshes_and_in_any_case(site, clock):
    idle, busy = Person(site.url, "first"), Person(site.url, "second")
    clock.ahead = accounts.IDLE - 60
    assert (idle.get("/", headers={"X-Refresh": "1"}).status_code, busy.get("/").status_code) == (200, 200)
    clock.ahead = accounts.IDLE + 60
    assert (idle.get("/").status_code, busy.get("/").status_code) == (303, 200)
    while busy.get("/").status_code == 200 and clock.ahead < 2 * accounts.LONGEST:
        clock.ahead += 1200
    assert accounts.LONGEST <= clock.ahead + 1 < accounts.LONGEST + 1200


@pytest.mark.parametrize("end", ["sign out", "remove", "new password"])
def test_a_copied_cookie_dies_with_its_session(site, end):
    person, thief = Person(site.url, "first"), Person(site.url)
    thief.client.cookies.update(person.client.cookies)
    assert thief.get("/").status_code == 200
    if end == "sign out":
        person.post("/sign-out")
    elif end == "remove":
        site.accounts.remove("first")
        site.accounts.add("first", "decide", PASSWORD)
    else:
        site.accounts.set_password("first", PASSWORD)
    assert thief.get("/").status_code == 303


@pytest.mark.parametrize("name", ["first", "nobody"])
def test_guesses_are_limited_even_when_made_at_once_and_show_no_names(site, clock, name):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: Person(site.url).sign_in(name, f"guess {n}"), range(8)))
    assert sorted(answer.status_code for answer in answers) == [401] * 5 + [429] * 3
    assert all("The name or the password is wrong." in words(each) for each in answers if each.status_code == 401)
    assert [Person(site.url).sign_in(each).status_code for each in (name.upper(), "second")] == [429, 303]
    clock.ahead = accounts.GUESSES_COUNT_FOR + 1
    assert Person(site.url).sign_in("first").status_code == 303


def test_trying_many_names_is_limited_too(site):
    person = Person(site.url)
    assert [person.sign_in(f"name{n}").status_code for n in range(32)] == [401] * 30 + [429] * 2


def test_accounts_are_made_on_the_command_line_and_hold_no_password(tmp_path, model_of, command, monkeypatch):
    site = Site(tmp_path, model_of("bert"))

    def account(*arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return command("site", "account", *arguments)

    assert "at least 12 characters" in account("add", "zoë", typed="short\n")[2]
    assert "no account name" in account("add", "<b>", typed=PASSWORD)[2]
    assert account("add", "zoë", "--role", "decide", typed="cafe\u0301 au lait, twice\r\n")[0] == 0
    assert "has an account" in account("add", "Zoë", typed=PASSWORD)[2]
    assert account("list")[1] == "zoë: decide\n"
    token = site.accounts.sign_in("zoë", "caf\u00e9 au lait, twice", "")
    stored = site.store.path.read_bytes()
    assert (b"$argon2id$v=19$m=65536,t=3,p=4$" in stored, b"au lait" in stored, token.encode() in stored) == (1, 0, 0)
    assert site.store.path.stat().st_mode & 0o077 == 0
    assert (account("remove", "zoë")[0], account("remove", "zoë")[0]) == (0, 2)


@pytest.mark.parametrize(
    ("console", "fault"),
    [
        ({"listen": "0.0.0.0:8470"}, "in the clear"),
        ({"listen": "ward.example:8470"}, "in the clear"),
        ({"certificate": "a.pem"}, "both `certificate` and `key`"),
        ({"listen": "0.0.0.0:8470", "certificate": "a.pem", "key": "a.key"}, "List them in `hosts`"),
        ({"certificate": "a.pem", "key": "a.key"}, "cannot use"),
    ],
)
def test_it_listens_beyond_loopback_only_with_tls(tmp_path, model_of, command, console, fault):
    jobs.write_hospital(tmp_path, "north", model_of("bert"), console=console)
    code, _, error = command("site", "console")
    assert (code, fault in error) == (2, True), error


def test_the_option_cannot_get_round_that(tmp_path, model_of, command):
    Site(tmp_path, model_of("bert"))
    assert "in the clear" in command("site", "console", "--listen", "0.0.0.0:8470")[2]


def test_the_command_serves_tls_with_a_secure_cookie(tmp_path, model_of):
    address, files = f"127.0.0.1:{free_port()}", {"certificate": f"tls/{CERTIFICATE}", "key": f"tls/{KEY}"}
    site = Site(tmp_path, model_of("bert"), console={"listen": address} | files)
    Authority.create(tmp_path / "ca.key")
    authority = Authority(tmp_path / "ca.key")
    authority.issue(tmp_path / "tls", ["127.0.0.1"])
    site.accounts.add("first", "decide", PASSWORD)
    with subprocess.Popen(
        [sys.executable, "-m", "silotune", "site", "console", "--site", tmp_path], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline().decode().split()[-1] == f"https://{address}/"
            trusted = ssl.create_default_context(cadata=authority.certificate().decode())
            person = Person(f"https://{address}", verify=trusted)
            cookie = person.sign_in("first").headers["set-cookie"]
            assert (cookie[:7], "Secure" in cookie, "Nothing is waiting" in person.text("/")) == ("__Host-", True, True)
            with pytest.raises(httpx.TransportError):
                Person(f"http://{address}").get("/sign-in")
        finally:
            process.terminate()
            until(lambda: process.poll() is not None)


def test_the_compose_file_reaches_the_console_and_its_certificate(tmp_path):
    jobs.write_notes(tmp_path / "notes.csv")
    files = [tmp_path / "tls.crt", tmp_path / "tls.key"]
    given = {"models": ["m"], "train": tmp_path / "notes.csv", "size": 50, "unit": "patient", "columns": {}}
    tls = [f"console.certificate={files[0]}", f"console.key={files[1]}"]
    without, served = (
        yaml.safe_load(Hospital.create(tmp_path / name, name, overrides=overrides, **given).write_compose().read_text())
        for name, overrides in (("plain", []), ("served", tls))
    )
    assert ("network_mode" in without["services"]["site"], served["services"]["site"]["network_mode"]) == (
        False,
        "host",
    )
    mounts = {each["source"]: each["read_only"] for each in served["services"]["site"]["volumes"][:-1]}
    assert [mounts[str(file)] for file in files] == [True, True]
