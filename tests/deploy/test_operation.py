"""A site over the years: its log, new exports, backups and upgrades."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

import silotune
from silotune.client_app.replies import fingerprint
from silotune.privacy import outbound_log as outbound
from silotune.privacy.ledger_format import FIRST_TABLES
from silotune.schema.deployment import RECORDS
from tests import jobs
from tests.client_app.operator import Operator


@pytest.fixture
def operator(tmp_path, model_of):
    return Operator(tmp_path / "north", model_of("bert"))


@pytest.fixture
def hospital(operator):
    return silotune.Hospital(operator.site)


def log_of(operator):
    return operator.folder / "ledger.outbound.jsonl"


def used(hospital):
    return hospital.ledger().populations["ward"].used


def test_the_log_has_the_size_and_digest_of_all_that_left(operator, hospital, command):
    received = []
    for kind in ("query", "train", "evaluate", "train"):
        answer = operator.send(kind)
        received.append((answer.kind, *fingerprint(operator.reply, operator.tensors)))
    assert [(entry.kind, entry.bytes, entry.digest) for entry in hospital.log()[0]] == received
    assert received[1][1] > sum(value.nbytes for value in operator.tensors.values()) > 0
    shown = json.loads(command("site", "ledger", "--json", "--site", operator.site)[1])
    assert [(run["steps"], run["epsilon"], run["job"]) for run in shown["runs"]] == [(2, 2.0, shown["log"][1]["job"])]
    assert "refused evaluation" in command("site", "ledger", "--site", operator.site)[1]


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [lines[0].replace(b'"enrolled"', b'"received"'), *lines[1:]],
        lambda lines: [*lines[:2], lines[2].replace(b'"round":2', b'"round":1')],
        lambda lines: [lines[0], lines[2]],
        lambda lines: lines[:2],
        lambda lines: [lines[1], lines[0], lines[2]],
        lambda lines: [*lines, lines[2]],
        lambda lines: [],
    ],
)
def test_an_edited_log_fails_verification(operator, command, edit):
    operator.send("query"), operator.send("train"), operator.send("train", round=2)
    assert command("site", "verify", "--site", operator.site)[0] == 0
    log_of(operator).write_bytes(b"".join(edit(log_of(operator).read_bytes().splitlines(keepends=True))))
    code, _, error = command("site", "verify", "--site", operator.site)
    assert (code, "fails verification" in error) == (2, True)


def test_a_noted_hash_shows_a_log_that_was_rewritten_with_its_ledger(operator, hospital, command, tmp_path):
    operator.send("query")
    noted = hospital.log()[1]
    operator.send("train")
    assert command("site", "verify", "--earlier", noted, "--site", operator.site)[0] == 0
    forged = Operator(tmp_path / "forged", operator.model)
    forged.send("train")
    assert command("site", "verify", "--earlier", noted, "--site", forged.site)[0] == 2


def test_a_crash_while_logging_sends_nothing_and_does_not_stop_the_site(operator, hospital, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(outbound, "adopt", None)
        assert (operator.send("train").rule, operator.tensors) == ("ledger", {})
    with log_of(operator).open("ab") as file:
        file.write(b'{"format":1,"numb')
    assert (operator.send("train").steps, operator.charged(), len(hospital.log()[0])) == (2, 2, 2)


def test_a_new_export_or_a_new_name_does_not_reset_the_budget(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), populations={"ward": {"epsilon": 2.0}})
    operator.send("train"), operator.send("train", round=2)
    jobs.write_notes(tmp_path / "march.csv", 60)
    text = operator.site.read_text().replace("notes.csv", "march.csv").replace("datasets.default", "datasets.march")
    operator.site.write_text(text)
    again = {"job": {"dataset": "march"}, "run": "b" * 32}
    assert operator.send("train", **again).rule == "lifetime"
    operator.site.write_text(text.replace("ward", "ward-2"))
    assert (operator.send("train", **again).rule, operator.charged()) == ("population", 4)


@pytest.mark.parametrize("loss", ["older", "missing", "damaged"])
def test_a_lost_ledger_stops_the_site_and_restoring_refunds_nothing(operator, hospital, tmp_path, loss):
    operator.send("train")
    hospital.backup(tmp_path / "backup")
    operator.send("train", round=2), operator.send("train", run="b" * 32)
    spent, file = used(hospital), operator.ledger.path
    file.unlink()
    if loss != "missing":
        file.write_bytes((tmp_path / "backup/ledger.sqlite").read_bytes() if loss == "older" else b"rubbish" * 999)
    assert (operator.send("train", run="c" * 32).rule, operator.tensors) == ("ledger", {})
    with pytest.raises(silotune.InputError, match="site restore"):
        hospital.start()
    assert "2 later charges" in " ".join(hospital.restore(tmp_path / "backup"))
    assert (used(hospital), operator.send("query").rule) == (pytest.approx(spent), "paused")
    hospital.pause(False)
    assert operator.send("train", run="b" * 32, round=2).rule == "restored"
    assert operator.send("train", run="c" * 32).steps == 2


def test_restoring_an_old_backup_over_a_sound_site_changes_nothing(operator, hospital, tmp_path):
    operator.send("train")
    hospital.backup(tmp_path / "backup")
    operator.send("train", round=2)
    assert (hospital.restore(tmp_path / "backup"), operator.charged()) == ([], 4)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "backup").iterdir())


def test_the_servers_record_shows_a_site_that_was_rolled_back_whole(operator, hospital, tmp_path, monkeypatch):
    monkeypatch.setenv(RECORDS, str(tmp_path / "records"))
    job = jobs.write_remote_job(tmp_path, operator.model, ["north"])
    old = shutil.copytree(operator.folder, tmp_path / "old")
    jobs.Federation([operator.site]).run_job(job, tmp_path / "first")
    spent = used(hospital)
    shutil.rmtree(operator.folder)
    shutil.copytree(old, operator.folder)
    with pytest.raises(silotune.RunError, match="has seen 2 charges from this site, whose ledger has 0"):
        jobs.Federation([operator.site]).run_job(job, tmp_path / "second")
    hospital.restore(record=tmp_path / "records/north.json")
    assert used(hospital) == pytest.approx(spent)
    assert hospital.restore(record=tmp_path / "records/north.json") == []
    hospital.pause(False)
    jobs.Federation([operator.site]).run_job(job, tmp_path / "third")
    assert used(hospital) > spent


def test_a_lost_log_is_given_up_only_on_request_and_says_so(operator, hospital):
    operator.send("train")
    head = hospital.log()[1]
    log_of(operator).unlink()
    assert operator.send("query").rule == "ledger"
    with pytest.raises(silotune.InputError, match="--new-log"):
        hospital.restore()
    hospital.restore(new_log=True)
    assert [(entry.kind, entry.digest) for entry in hospital.log()[0]] == [("break", head)]
    assert operator.charged() == 2


def test_a_ledger_of_format_1_opens_with_all_its_charges(operator, hospital):
    operator.ledger.path.unlink()
    with closing(sqlite3.connect(operator.ledger.path, isolation_level=None)) as db:
        db.executescript(FIRST_TABLES)
        db.execute("INSERT INTO populations VALUES ('ward', 'patient', 8.0, 1e-5, 4)")
        db.execute("INSERT INTO events VALUES (1, '2026-01-01', 'ward', 'old', 1, 'dp-sgd', 0.2, 3.0, 7)")
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
    assert (operator.send("train").steps, operator.charged()) == (2, 9)
    assert [run.steps for run in hospital.ledger().runs] == [7, 2]


def test_a_site_learns_what_the_threshold_finds_in_its_own_records(operator, hospital, tmp_path, command):
    jobs.write_notes(tmp_path / "public.csv", 100)
    public = {"validation": {"file": "public.csv"}, "data": {"text": "{note}", "label": "triage"}}
    job = jobs.write_remote_job(tmp_path, operator.model, ["north"], calibration={"sensitivity": 0.95}, **public)
    jobs.Federation([operator.site]).run_job(job, tmp_path / "run")
    flags = ["--keep", "triage", "--out", tmp_path / "risks.jsonl"]
    assert (
        "'urgent' at a risk of" in command("predict", hospital.adapter(), operator.folder / "held-out.csv", *flags)[1]
    )
    rows = [json.loads(line) for line in (tmp_path / "risks.jsonl").read_text().splitlines()]
    found = [row["labels"] == ["urgent"] for row in rows if row["triage"] == "urgent"]
    said = command("site", "evaluate", "--site", operator.site, "--set", "rounds=1")[1]
    assert f"it finds {sum(found) / len(found):.0%} " in said
    assert f"the true rate here is {len(found) / len(rows):.1%}" in said


def test_a_site_compares_four_models_and_sends_nothing(operator, hospital, tmp_path, command):
    job = jobs.write_remote_job(tmp_path, operator.model, ["north"], rounds=4)
    jobs.Federation([operator.site]).run_job(job, tmp_path / "run")
    before = hospital.log(), operator.charged()
    result, folder = hospital.evaluate()
    assert list(result.arms) == ["base", "local", "federated", "tuned"]
    scores = {name: arm.metrics.macro_f1 for name, arm in result.arms.items()}
    assert scores["local"] > scores["base"] + 0.1
    assert result.arms["local"].federated_minus_this.value == pytest.approx(scores["federated"] - scores["local"])
    assert "no guarantee" in (folder / "tuned/README.md").read_text()
    assert len(silotune.predict(folder / "tuned", ["mild"])) == 1
    said = command("site", "evaluate", "--site", operator.site, "--set", "rounds=1")[1]
    assert (" a model trained only here, with no privacy: macro-F1 " in said, "threshold" in said) == (True, False)
    assert command("site", "evaluate", "--site", operator.site, "--set", "lora.rank=3")[0] == 2
    assert silotune.audit(hospital.adapter(), site=operator.site, overrides=["audit.parts=['memorization']"]).audit
    assert (hospital.log(), operator.charged()) == before


@pytest.mark.parametrize("witness", ["log", "record"])
def test_a_run_with_no_guarantee_is_not_forgotten(tmp_path, model_of, monkeypatch, witness):
    monkeypatch.setenv(RECORDS, str(tmp_path / "records"))
    operator = Operator(tmp_path / "north", model_of("bert"), policy={"mechanisms": ["none"]})
    hospital = silotune.Hospital(operator.site)
    hospital.backup(tmp_path / "backup")
    job = jobs.write_remote_job(tmp_path, operator.model, ["north"], privacy={"mechanism": "none"})
    jobs.Federation([operator.site]).run_job(job, tmp_path / "run")
    operator.ledger.path.unlink()
    if witness == "record":
        log_of(operator).unlink()
    hospital.restore(tmp_path / "backup", record=tmp_path / "records/north.json" if witness == "record" else None)
    statement = hospital.ledger()
    assert statement.populations["ward"].void
    assert [(run.mechanisms, run.steps) for run in statement.runs] == [(["none"], 4)]


def test_giving_up_a_damaged_log_keeps_the_charges_that_it_shows(operator, hospital, tmp_path):
    operator.send("query")
    hospital.backup(tmp_path / "backup")
    operator.send("train"), operator.send("train", round=2), operator.send("query")
    first, second, *rest = log_of(operator).read_bytes().splitlines(keepends=True)
    log_of(operator).write_bytes(b"".join([first, b"x" + second, *rest]))
    operator.ledger.path.unlink()
    hospital.restore(tmp_path / "backup", new_log=True)
    assert operator.charged() == 4


def test_a_run_ends_when_ledger_and_log_both_come_from_a_backup(operator, hospital, tmp_path):
    operator.send("train")
    hospital.backup(tmp_path / "backup")
    operator.send("train", round=2)
    operator.ledger.path.unlink(), log_of(operator).unlink()
    assert "--record" in " ".join(hospital.restore(tmp_path / "backup"))
    hospital.pause(False)
    assert operator.send("train", round=2).rule == "restored"
