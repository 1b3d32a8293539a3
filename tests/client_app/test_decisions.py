"""What a job says of itself, who decided on it, and what a flood of requests can do."""

import getpass
import io
import shutil
import subprocess
import sys

import pytest

import silotune
from silotune.privacy import consent, flood
from silotune.schema.spec import JobSpec
from silotune.server_app.stats import stats_job
from tests import jobs
from tests.client_app.operator import Operator

CLAIMS = {"purpose": "Triage", "requester": "Research office", "reference": "IRB-7"}


@pytest.fixture
def operator(tmp_path, model_of):
    return Operator(tmp_path / "north", model_of("bert"), policy={"approval": None})


@pytest.fixture
def hospital(operator):
    return silotune.Hospital(operator.site)


@pytest.fixture
def digest(operator, hospital):
    operator.send("query", job=CLAIMS)
    return hospital.log()[0][-1].job


@pytest.mark.parametrize("change", [*({key: "other"} for key in CLAIMS), {"purpose": None}, {"start_from": "earlier"}])
def test_a_changed_claim_needs_a_new_approval(operator, hospital, digest, change):
    hospital.approve(digest, confirm=True)
    assert operator.send("train", job=CLAIMS | change).rule == "approval"
    assert operator.send("train", job=CLAIMS).steps == 2


def test_claims_are_shown_as_the_operators_and_so_is_an_earlier_adapter(operator, command):
    operator.send("query", job={"purpose": "Two\nlines", "start_from": "/secret/place"})
    output = command("site", "jobs", "--site", operator.site)[1]
    for line in ('Purpose     The operator says: "Two lines"', "Requester   None is given.", "Starts from An earlier"):
        assert line in output
    assert b"secret" not in (operator.folder / "ledger.sqlite").read_bytes()


def test_a_run_that_began_before_jobs_named_their_earlier_adapter_goes_on(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"))
    spec = silotune.load_job(jobs.write_remote_job(tmp_path, operator.model, ["north"], start_from="earlier")).spec()
    silent = spec.model_copy(update={"earlier_adapter": False})
    assert [operator.send("train", spec=each, round=at).steps for at, each in ((1, silent), (2, spec))] == [2, 2]
    assert operator.send("train", spec=spec, run="b" * 32).steps == 2
    assert operator.send("train", spec=silent, run="b" * 32, round=2).rule == "job"


def test_a_policy_may_require_claims_which_statistics_carry_too(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy={"required_fields": ["purpose", "reference"]})
    answer = operator.send("query", job={"purpose": " \u200b\n", "requester": "Research office"})
    assert (answer.rule, "`purpose` and `reference`" in answer.reason) == ("required_fields", True)
    assert operator.send("query", job=CLAIMS).kind == "enrolled"
    job = silotune.load_job(jobs.write_remote_job(tmp_path, operator.model, ["north"], **CLAIMS))
    assert stats_job(job, 0.3).spec().claims == CLAIMS


def test_each_command_logs_who_decided_and_why(operator, hospital, digest, command, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    for arguments in (["approve", digest, "--by", "The committee"], ["pause"], ["unpause"], ["reject", digest]):
        assert command("site", *arguments, "--reason", f"To {arguments[0]}", "--site", operator.site)[0] == 0
    user, lines = getpass.getuser(), hospital.log()[0][1:]
    assert [(line.rule, line.job, line.signature.who, line.signature.why) for line in lines] == [
        ("approved", digest, "The committee", "To approve"),
        ("paused", None, user, "To pause"),
        ("unpaused", None, user, "To unpause"),
        ("rejected", digest, user, "To reject"),
    ]
    assert {line.signature.via for line in lines} == {f"the system account {user}"}
    assert (
        f"Rejected    by {user} (the system account {user}) at {lines[3].at[:19]} UTC: To reject"
        in command("site", "jobs", "--site", operator.site)[1]
    )
    assert command("site", "pause", "--reason", "x" * 1001, "--site", operator.site)[0] == 2


@pytest.mark.parametrize(("action", "state"), [("approve", "waiting"), ("reject", "rejected")])
def test_a_decision_that_only_the_log_holds_can_forbid_and_never_permit(operator, hospital, digest, action, state):
    before = operator.ledger.path.read_bytes()
    getattr(hospital, action)(hospital.request(digest), reason="Before the crash")
    operator.ledger.path.write_bytes(before)
    hospital.log()
    request = hospital.request(digest)
    assert (request.state, [each.signature.why for each in request.decisions]) == (state, ["Before the crash"])


def test_with_a_damaged_log_a_site_can_forbid_and_not_permit(operator, hospital, digest):
    shown = hospital.request(digest)
    (log := operator.folder / "ledger.outbound.jsonl").rename(aside := operator.folder / "aside")
    with pytest.raises(silotune.InputError, match="fails verification"):
        hospital.approve(shown)
    for forbid in (hospital.pause, lambda: hospital.reject(digest)):
        with pytest.raises(silotune.InputError, match="but that is not logged"):
            forbid()
    aside.rename(log)
    assert (hospital.ledger().paused, hospital.request(digest).state) == (True, "rejected")


def test_waiting_jobs_are_limited_in_number_and_in_size(operator, hospital, digest):
    spec = hospital.request(digest).spec

    def rule(number, size):
        given = JobSpec.model_validate(spec.model_dump() | {"seed": number, "labels": ["a", "b" * size]})
        with pytest.raises(consent.RefusalError) as refusal:
            consent.require_consent(operator.ledger, "a" * 32, given, None, use=True)
        return refusal.value.rule

    assert [rule(1, size) for size in (5_000_000, 3_000_000, 3_000_001, 3_000_002)] == [
        "queue",
        *["approval"] * 2,
        "queue",
    ]
    assert [rule(number, 1) for number in range(98)] == ["approval"] * 97 + ["queue"]
    assert operator.ledger.path.stat().st_size < 7_000_000


@pytest.mark.parametrize("cause", ["requests", "disk"])
def test_a_flood_stops_the_log_from_growing_and_costs_nothing(tmp_path, model_of, monkeypatch, cause):
    operator = Operator(tmp_path, model_of("bert"), connection={"address": "127.0.0.1:1"})
    hospital, usage = silotune.Hospital(operator.site), shutil.disk_usage(tmp_path)
    with monkeypatch.context() as limits:
        limits.setattr(flood, "BYTES_A_DAY", 1000)
        if cause == "disk":
            limits.setattr(shutil, "disk_usage", lambda _: usage._replace(total=2**40, free=2**29))
        rules = [operator.send("query", job={"lora": {"rank": 65}}).rule for _ in range(8)]
        logged = rules.index("flood")
        assert (rules[logged:], bool(logged)) == (["flood"] * (8 - logged), cause == "requests")
        assert (operator.send("train").rule, operator.reply.charges, operator.charged()) == ("flood", 0, 0)
        assert [(line.kind, line.rule) for line in hospital.log()[0][logged:]] == [("flood", cause)]
        hospital.pause(False)
        limits.undo()
        limits.setattr(flood, "BYTES_A_DAY", 1000)
        with operator.ledger.transaction() as db:
            db.execute("UPDATE site SET day = '2000-01-01'")
        assert operator.send("train").steps == 2


def test_listing_past_jobs_loads_no_heavy_library(operator, hospital, digest):
    hospital.reject(digest)
    script = "import sys, silotune.cli.main as m; m.cli(['site', 'jobs'], standalone_mode=False); print(*sys.modules)"
    listed = subprocess.run([sys.executable, "-c", script], cwd=operator.folder, capture_output=True, text=True).stdout
    assert (digest[:24] in listed, {"torch", "scipy", "opacus", "transformers"} & set(listed.split())) == (True, set())


def test_the_cost_is_the_most_that_feedback_can_spend(operator, hospital):
    job = {"training": {"batch_size": 1}, "sites": {"north": {"epsilon": 4.0}}}
    spec = silotune.load_job(jobs.write_remote_job(operator.folder, operator.model, ["north"], **job)).spec()
    operator.send("query", spec=(spec := spec.model_copy(update={"noise_floor": 0.1})))
    request = hospital.request(spec.digest)
    assert ("of what is left" in request.concerns[0], "As planned it takes 0.0%" in request.plan["Why so"]) == (1, 1)
    hospital.approve(request, confirm=True)
    operator.send("train", spec=spec, noise_factor=0.1)
    assert 0.05 < hospital.ledger().populations["ward"].used <= request.cost.share


def test_a_request_says_what_it_and_earlier_runs_do_to_the_lifetime(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy={"mechanisms": ["dp-sgd", "powerdp", "none"]})
    hospital = silotune.Hospital(operator.site)

    def cost(**job):
        operator.send("train", job=job, run=f"{len(hospital.log()[0]):032x}")
        request = hospital.request(hospital.log()[0][-1].job)
        return request.plan["Cost"], request.cost

    assert (
        "Once it has run, the lifetime budget holds only if the server is honest"
        in cost(strategy="fedpower", privacy={"mechanism": "powerdp"})[0]
    )
    cost(privacy={"mechanism": "none"})
    assert cost() == ("The lifetime budget bounds nothing, because an earlier run had no guarantee.", None)


def test_automatic_runs_and_adapters_that_cost_nothing_count_as_a_flood(tmp_path, model_of, monkeypatch):
    operator = Operator(tmp_path, model_of("bert"), connection={"address": "127.0.0.1:1"})
    assert operator.send("evaluate", job={"labels": ["routine", "u" * 5_000_000]}).rule == "queue"
    monkeypatch.setattr(flood, "BYTES_A_DAY", 2.5 * flood.AUTOMATIC_RUN)
    answers = [operator.send("query.deliver", run=digit * 32) for digit in "1234"]
    assert ([answer.kind for answer in answers[:3]], answers[3].rule) == (["received"] * 3, "flood")


def test_a_rejection_that_is_newer_than_the_restored_ledger_still_holds(operator, hospital):
    before = operator.ledger.path.read_bytes()
    operator.send("query")
    hospital.reject(hospital.log()[0][-1].job)
    operator.ledger.path.write_bytes(before)
    hospital.restore()
    assert operator.send("query").rule == "rejected"


def test_a_person_is_asked_before_undoing_a_colleagues_rejection(operator, hospital, digest, command, monkeypatch):
    hospital.reject(digest, reason="No consent", by="The committee")
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO("n\n"))
    monkeypatch.setattr(typed, "isatty", lambda: True)
    code, output, _ = command("site", "approve", digest, "--site", operator.site)
    assert (code, "No consent" in output, hospital.request(digest).state) == (2, True, "rejected")
