"""What the release stored opens whole, and what it began ends as the release itself would have ended it.

These tests share one module so that a parallel run makes the stored files once.
"""

import dataclasses
import json
import tomllib
from contextlib import chdir

import dp_accounting
import pytest
import transformers
from cryptography.x509 import load_pem_x509_certificate
from safetensors.numpy import load_file

import silotune
from silotune.runtime.control import Control, FlowerRun, Node
from silotune.schema.settings import Lora, PowerDP, Privacy, Training
from tests import jobs
from tests.compat.defaults import LATER, changed_defaults

RUNS = ("dp-sgd", "minimal", "no-privacy", "secure-sum", "powerdp", "generation")
HOSPITALS = ("north", "south")
WEIGHTS = "adapter_model.safetensors"

UNUSED_KEY = pytest.mark.xfail(
    strict=True, reason="a key of another mechanism is refused unless it has today's default"
)
BORROWED_KEY = pytest.mark.xfail(strict=True, reason="a split run takes its schedule from a federated job's default")
UNSET_KEY = pytest.mark.xfail(strict=True, reason="a run's job.toml omits unset keys, which then take a later default")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """As the release ran: another device rounds in another way, and in bf16 so does another shape of pass."""
    for name in ("cuda.is_available", "cpu._is_avx512_bf16_supported", "cpu._is_amx_tile_supported"):
        monkeypatch.setattr(f"torch.{name}", lambda: False)


@pytest.fixture
def later_defaults():
    with changed_defaults(LATER):
        yield


def leaves(value, path=""):
    if isinstance(value, dict) and value:
        return {at: leaf for key, each in value.items() for at, leaf in leaves(each, f"{path}/{key}").items()}
    if isinstance(value, list | tuple):
        return {f"{path}/length": len(value)} | (leaves(dict(enumerate(value)), path) if value else {})
    return {path: "empty" if value == {} else value}


def assert_holds(now, released, tolerance=1e-6):
    """Every released value is there and the same. A table may have gained keys."""
    now, released = leaves(now), leaves(released)
    pairs = {path: (now.get(path, "missing"), was) for path, was in released.items()}
    assert {path: pair for path, pair in pairs.items() if pair[0] != pytest.approx(pair[1], abs=tolerance)} == {}


def dump(model):
    return model.model_dump(mode="json")


def predictions(release, folder, predict=silotune.predict, **options):
    return [dataclasses.asdict(each) for each in predict(folder, release.seen["texts"], max_new_tokens=4, **options)]


def site_view(folder):
    hospital = silotune.Hospital(folder)
    entries, head = hospital.log()
    return {
        "site": dump(hospital.site),
        "ledger": dump(hospital.ledger()),
        "log": [dump(entry) for entry in entries],
        "last_hash": head,
        "jobs": [dump(request) for request in hospital.jobs()],
    }


def outcome(summary):
    """All of a summary that depends on neither the secret noise nor the wording."""
    kept = ("mechanism", "unit", "budget", "epsilon", "delta", "events")
    sites = {
        name: {key: site[key] for key in ("size", "labels", "steps", "retired_in_round")}
        | {key: site["privacy"][key] for key in kept}
        for name, site in summary["sites"].items()
    }
    return {key: summary[key] for key in ("status", "rounds", "server_noise", "undelivered")} | {"sites": sites}


def spending(view):
    """All of a site's ledger but the ids and times of its runs."""
    runs = [{key: run[key] for key in run.keys() - {"run", "began"}} for run in view["ledger"]["runs"]]
    return {"populations": view["ledger"]["populations"], "runs": runs}


def assert_within_budget(summary):
    """By an accountant that is not Silotune's."""
    for privacy in (site["privacy"] for site in summary["sites"].values() if site["privacy"]["budget"]):
        accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=0.01)
        for event in privacy["events"]:
            noise = dp_accounting.GaussianDpEvent(event["noise_multiplier"])
            accountant.compose(dp_accounting.PoissonSampledDpEvent(event["sample_rate"], noise), event["steps"])
        assert 0 < accountant.get_epsilon(privacy["delta"]) <= privacy["budget"]
        assert privacy["budget_used"] <= 1


def assert_same_weights(adapter, released):
    now, was = load_file(adapter / WEIGHTS), load_file(released / WEIGHTS)
    assert now.keys() == was.keys()
    assert max(abs(now[name] - was[name]).max() for name in was) < 1e-4


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_whole(release, name):
    folder, seen = release.restore("finished", name), release.seen["runs"][name]
    run = folder / "run"
    assert_holds({site: site_view(run / "sites" / site) for site in seen["sites"]}, seen["sites"])
    assert_holds(dump(silotune.run(folder / "job.toml", out=run, resume=True).summary), seen["summary"])
    assert_holds(predictions(release, run), seen["predictions"], 1e-4)


@pytest.mark.parametrize("name", ["dp-sgd", "generation"])
def test_a_finished_run_is_evaluated_and_gets_a_new_report(release, command, name):
    run = release.restore("finished", name) / "run"
    (run / "report.html").unlink()
    code, output, errors = command("evaluate", run, "--json")
    assert code == 0, errors
    assert_holds(json.loads(output), release.seen["runs"][name]["evaluation"], 1e-3)
    assert "north" in (run / "report.html").read_text()


def test_a_finished_run_is_exported(release, command, tmp_path):
    run = release.restore("finished", "dp-sgd") / "run"
    assert command("export", run, "--out", "adapter")[0] == 0
    assert_holds(predictions(release, tmp_path / "adapter"), release.seen["runs"]["dp-sgd"]["predictions"], 1e-4)


def test_an_adapter_without_its_run_predicts_and_merges(release, tmp_path):
    adapter, seen = release.restore("finished", "adapter"), release.seen["runs"]["dp-sgd"]["predictions"]
    assert_holds(predictions(release, adapter), seen, 1e-4)
    merged = silotune.export(adapter, tmp_path / "merged", merged=True)
    assert transformers.AutoConfig.from_pretrained(merged).id2label == {0: "routine", 1: "urgent"}
    assert list(merged.glob("*.safetensors"))


def test_an_adapter_reads_a_file_with_its_stored_columns_and_starts_a_new_run(release, tmp_path):
    adapter = release.restore("finished", "adapter", "dp-sgd")
    folder, scores = release.live / "dp-sgd", release.seen["runs"]["dp-sgd"]["evaluation"]["sites"]["south"]
    assert len(silotune.predict(adapter, file=folder / "south-test.csv")) == scores["rows"]
    overrides = [f"start_from={adapter}", "rounds=1", "only_site=south"]
    summary = silotune.run(folder / "job.toml", overrides=overrides, out=tmp_path / "run").summary
    assert summary.sites["south"].initial_metrics.loss == pytest.approx(scores["metrics"]["loss"], abs=2e-3)


def assert_resumes(release, command, name):
    folder, seen = release.restore("begun", name), release.seen["runs"][name]
    run = folder / "run"
    first_round = json.loads((run / "metrics.jsonl").read_text())
    code, _, errors = command("run", folder / "job.toml", "--out", run, "--resume")
    assert code == 0, errors

    summary = read_json(run / "summary.json")
    assert_holds(outcome(summary), outcome(seen["summary"]))
    assert_within_budget(summary)
    assert_holds(json.loads((run / "metrics.jsonl").read_text().splitlines()[0]), first_round)
    for site, view in seen["sites"].items():
        assert_holds(spending(site_view(run / "sites" / site)), spending(view))
    released = release.finished / name / "run/adapter"
    assert_holds(read_json(run / "adapter/silotune.json"), read_json(released / "silotune.json"))
    if name == "no-privacy":
        assert_same_weights(run / "adapter", released)


@pytest.mark.parametrize("name", ["dp-sgd", "no-privacy"])
def test_an_interrupted_run_resumes(release, command, name):
    assert_resumes(release, command, name)


def test_the_later_defaults_reach_a_new_run(release, later_defaults):
    job = silotune.load_job(release.restore("begun", "minimal") / "job.toml")
    assert (job.rounds, job.lora.rank, job.training.local_steps) == (41, 5, 1)
    assert silotune.load_job(release.live / "minimal/job.toml", overrides=["rounds=2"]).training.local_steps == 3


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_keeps_its_settings_under_later_defaults(release, command, later_defaults, name):
    assert_resumes(release, command, name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("secure-sum", {Privacy: {"clip_norm": 1.0, "delta": 1e-6}}, id="dp-sgd"),
        pytest.param("powerdp", {PowerDP: {"clip_norm": 0.5, "iterations": 2}}, id="powerdp"),
        pytest.param("powerdp", {Privacy: {"clip_norm": 1.0}}, id="dp-sgd-under-powerdp", marks=UNUSED_KEY),
        pytest.param("secure-sum", {PowerDP: {"clip_norm": 0.5}}, id="powerdp-under-dp-sgd", marks=UNUSED_KEY),
        pytest.param("dp-sgd", {Lora: {"layers": 2}, Training: {"batch_share": 0.9}}, id="unset", marks=UNSET_KEY),
    ],
)
def test_an_interrupted_run_keeps_its_settings_under_other_later_defaults(release, command, name, changes):
    with changed_defaults(changes):
        assert_resumes(release, command, name)


def test_a_setting_that_the_user_changes_is_still_refused(release, command, later_defaults):
    folder = release.restore("begun", "minimal")
    code, _, errors = command("run", folder / "job.toml", "--out", folder / "run", "--resume", "--set", "rounds=13")
    assert (code, "`rounds`" in errors) == (2, True)


def test_an_interrupted_demo_resumes_under_later_defaults(release, later_defaults):
    run, seen = release.restore("begun", "demo"), release.seen["demo"]
    summary = silotune.demo(overrides=seen["overrides"], out=run, resume=True).summary
    assert_holds(outcome(dump(summary)), outcome(seen["summary"]))


@pytest.mark.parametrize("mode", ["none", "mixguard"])
def test_a_finished_split_run_opens_whole(release, mode):
    folder, seen = release.restore("finished", f"split-{mode}"), release.seen["splits"][mode]
    run = folder / "run"
    summary = silotune.split_train(folder / "job.toml", local=True, out=run, resume=True).summary
    assert_holds(dump(summary), seen["summary"])
    assert_holds(predictions(release, run), seen["predictions"], 1e-4)
    assert_holds(dump(silotune.evaluate(run, folder / "test.csv")), seen["evaluation"], 1e-3)
    split = predictions(release, run, silotune.split_predict, local=True)
    # MixGuard draws new secrets for each prediction.
    if mode == "none":
        assert_holds(split, seen["split_predictions"], 1e-4)
    assert [sum(each["probabilities"].values()) for each in split] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("mode", "changes"),
    [
        pytest.param("none", LATER, id="none"),
        pytest.param("mixguard", LATER, id="mixguard"),
        pytest.param("none", {Training: {"schedule": "cosine"}}, id="schedule", marks=BORROWED_KEY),
    ],
)
def test_an_interrupted_split_run_keeps_its_settings_under_later_defaults(release, command, mode, changes):
    folder, seen = release.restore("begun", f"split-{mode}"), release.seen["splits"][mode]["summary"]
    with changed_defaults(changes):
        code, _, errors = command("split", "train", folder / "job.toml", "--local", "--out", folder / "run", "--resume")
    assert code == 0, errors
    summary = read_json(folder / "run/summary.json")
    assert_holds(summary, {key: seen[key] for key in ("status", "defence", "cut", "rows", "steps")})
    assert summary["progress"]["losses"][:2] == seen["progress"]["losses"][:2]
    if mode == "none":
        assert_same_weights(folder / "run/adapter", release.finished / "split-none/run/adapter")


@pytest.fixture
def deployed(release):
    """The coordinator and its hospitals, with one run done, one halted, and three jobs that have not run."""
    release.restore("begun", "coordinator", *HOSPITALS, "jobs", "backup")
    return release.seen["deployment"]


@pytest.fixture
def coordinator(release, deployed, monkeypatch):
    """Only the SuperLink is left out: its runs are calls to the two apps in this process."""
    folder = release.live / "coordinator"
    nodes = [Node(number, name, True, "", b"") for number, name in enumerate(HOSPITALS)]
    runs = {read_json(folder / "serverapp/jobs/done/submission.json")["flower_run"]: FlowerRun(True, "completed", "")}
    runs[read_json(folder / "serverapp/jobs/halted/submission.json")["flower_run"]] = FlowerRun(True, "stopped", "")

    def start(control, app, config):
        with chdir(folder / "serverapp"), monkeypatch.context() as patch:
            # As the stored compose file sets it.
            patch.setenv("SILOTUNE_RECORDS", "records")
            jobs.Federation([release.live / name / "site.toml" for name in HOSPITALS]).run_job(**config)
        runs[max(runs) + 1] = FlowerRun(True, "completed", "")
        return max(runs)

    monkeypatch.setattr(Control, "nodes", lambda control: nodes)
    monkeypatch.setattr(Control, "runs", lambda control: runs)
    monkeypatch.setattr(Control, "start", start)
    return silotune.Federation(folder)


@pytest.mark.parametrize("name", HOSPITALS)
def test_a_site_keeps_its_policy_charges_decisions_and_log(release, deployed, command, name):
    site, seen = release.live / name, deployed["sites"][name]
    assert sorted(job["state"] for job in seen["jobs"]) == ["approved", "rejected", "used", "used", "waiting"]
    assert seen["ledger"]["populations"]["patients"]["used"] > 0
    assert_holds(site_view(site), seen)
    # The first opening may have migrated the ledger.
    code, output, errors = command("site", "ledger", "--site", site, "--json")
    assert code == 0, errors
    assert_holds(json.loads(output), seen["ledger"] | {"log": seen["log"], "last_hash": seen["last_hash"]})
    assert command("site", "verify", "--site", site, "--earlier", seen["last_hash"])[0] == 0
    assert_holds(predictions(release, silotune.Hospital(site).adapter()), deployed["predictions"], 1e-4)


def test_a_line_changed_in_a_stored_log_is_still_found(release, deployed, command):
    log = release.live / "north/state/ledger.outbound.jsonl"
    log.write_text(log.read_text().replace('"round":1', '"round":2', 1))
    assert command("site", "verify", "--site", release.live / "north")[0] == 2


def test_a_lost_site_comes_back_from_its_backup_and_the_servers_record(release, deployed, command, tmp_path):
    record = release.live / "coordinator/serverapp/records/north.json"
    code, _, errors = command("site", "restore", release.live / "backup", "--record", record, "--site", "north")
    assert code == 0, errors
    assert_holds(spending(site_view(tmp_path / "north")), spending(deployed["restored"]))
    assert (tmp_path / "north/card.toml").read_text() == (release.live / "north/card.toml").read_text()


def test_a_lost_ledger_comes_back_from_its_backup_and_the_log(release, deployed, command):
    site = release.live / "north"
    (site / "state/ledger.sqlite").unlink()
    code, _, errors = command("site", "restore", release.live / "backup", "--site", site)
    assert code == 0, errors
    assert_holds(site_view(site)["ledger"]["populations"], deployed["sites"]["north"]["ledger"]["populations"])


def test_the_coordinator_knows_its_runs(release, deployed, coordinator, tmp_path):
    assert_holds([dataclasses.asdict(run) for run in coordinator.status().runs], deployed["runs"])
    assert_holds(dump(coordinator.follow("done")), deployed["summary"])
    assert_holds(predictions(release, coordinator.fetch("done", tmp_path / "done")), deployed["predictions"], 1e-4)


def test_renewing_keeps_the_address_and_the_authority_that_the_sites_trust(release, coordinator):
    coordinator.renew()
    invitation = tomllib.loads(coordinator.invitation.read_text())
    trusted = load_pem_x509_certificate((release.live / "north/ca.crt").read_bytes())
    assert invitation["address"] == "localhost:8443"
    assert load_pem_x509_certificate(invitation["ca"].encode()).public_key() == trusted.public_key()


@pytest.mark.parametrize(
    ("job", "state"),
    [
        ("approved", "accepts"),
        ("rejected", "refuses"),
        ("waiting", "waiting for approval"),
        ("done", "waiting for approval"),
    ],
)
def test_a_stored_decision_still_applies(release, deployed, coordinator, job, state):
    answers = coordinator.ask(release.live / "jobs" / job / "job.toml")
    assert answers.job == deployed["digests"][job]
    assert {name: site.state for name, site in answers.sites.items()} == dict.fromkeys(HOSPITALS, state)


def test_a_halted_run_resumes_and_an_approved_job_runs(release, deployed, coordinator):
    # A site that no longer knew the job would keep the run waiting for an approval.
    assert coordinator.ask(release.live / "jobs/approved/job.toml").accepted
    with changed_defaults(LATER):
        coordinator.resume("halted")
    coordinator.submit(release.live / "jobs/approved/job.toml", name="approved")

    later = deployed["later"]
    halted, approved = (dump(coordinator.follow(name)) for name in ("halted", "approved"))
    assert_holds(outcome(halted), outcome(later["summaries"]["halted"]))
    # It was approved at the cost of the release's accountant, and less noise would take more of the lifetime.
    assert all(site["privacy"]["order"] for site in approved["sites"].values())
    assert [site["steps"] for site in approved["sites"].values()] == [4, 4]
    for summary in (halted, approved):
        assert_within_budget(summary)
    for name in HOSPITALS:
        view, before = site_view(release.live / name), deployed["sites"][name]
        assert_holds(view["log"][: len(before["log"])], before["log"])
        assert_holds(spending(view)["runs"][:2], spending(later["sites"][name])["runs"][:2])
        assert {job["digest"]: job["state"] for job in view["jobs"]}[deployed["digests"]["approved"]] == "used"
