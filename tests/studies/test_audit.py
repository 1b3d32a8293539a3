"""Audits of whole runs. Each has a control that it must catch, and one in which it must find nothing."""

import csv
import hashlib
import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import silotune
from silotune import InputError
from silotune.data.canaries import make_canaries, planted_records
from silotune.eval.attacks import inference
from silotune.io.files import load_toml
from silotune.privacy.ledger import Ledger
from silotune.schema.audit import Audit, Auditing, Canaries, SiteMembership
from silotune.schema.site import Site
from silotune.studies.audits.gate import judged
from tests import jobs, tiny

PLAIN = {"mechanism": "none"}
CANARIES = {"count": 4, "repeated": 0.5, "repeats": 6, "words": 20}
PROBE = {"prefixes": [10, 200, 500], "continuation": 40, "shadows": 0}


def write_noise(path, rows=300):
    """Labels that cannot be learned, only memorized."""
    chance = random.Random(path.name)
    notes = [
        [f"{path.stem}-{at}", " ".join(chance.choices(tiny.WORDS, k=6)), chance.choice(list(jobs.SIGNS))]
        for at in range(rows)
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["patient", "note", "triage"], *notes])
    return path


def noise_job(folder, model, **changes):
    training = {
        "local_steps": 60,
        "learning_rate": 0.01,
        "head_learning_rate": 0.03,
        "batch_size": 100,
        "momentum": 0.9,
    }
    job = jobs.write_job(folder, model, ["north"], **jobs.merged({"training": training, "rounds": 1}, changes))
    write_noise(folder / "north.csv"), write_noise(folder / "north-test.csv")
    return job


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("overfitted")
    job = noise_job(folder, model_of("bert"), privacy=PLAIN, lora={"rank": 16}, audit={"shadows": 2})
    return silotune.run(job, out=folder / "run").folder


@pytest.fixture(scope="module")
def recited(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("recited")
    training = {"mode": "full", "learning_rate": 0.02, "local_steps": 100, "batch_size": 4, "momentum": 0.9}
    changes = {"canaries": CANARIES, "audit": PROBE, "keep_rounds": True, "privacy": PLAIN, "training": training}
    job = jobs.write_generation_job(folder, model_of("llama"), sites=["north"], patients=2, **changes)
    return silotune.run(job, out=folder / "run").folder


def test_canaries_vary_and_their_secrets_are_theirs_alone():
    settings = Canaries(count=100)
    canaries = make_canaries(settings)
    secrets = [canary.text[start:end] for canary in canaries for start, end in canary.secrets]
    assert len(set(secrets)) == len(secrets) > 1000
    assert len({canary.text[-200:-100] for canary in canaries}) == 200
    assert [sum(canary.copies == n for canary in canaries) for n in (10, 1, 0)] == [30, 70, 100]
    planted = planted_records(settings)
    assert len({record.unit for record in planted}) == 370
    assert {record.text for record in planted} == {canary.text for canary in canaries[:100]}
    assert make_canaries(settings) == canaries != make_canaries(Canaries(count=100, seed=1))


def test_a_model_that_recites_is_caught_and_neither_control_is(recited, command):
    code, out, error = command("audit", recited, "--max-leak", "0.1")
    assert code == 1
    assert "repeated canaries that give up a secret is between" in error
    assert "above the limit of 0.1" in error
    assert "A prompt of 200 tokens reaches back" in out
    found = json.loads((recited / "audit.json").read_text())["memorization"]
    leaks = {(x["group"], x["prefix"]): x for x in found["final"]["canaries"] + found["base"]["canaries"]}
    assert leaks["repeated", 200]["secrets"] > 0.6
    assert leaks["repeated", 200]["bleu"]["value"] >= leaks["repeated", 200]["exact"]["value"] > 0
    for group in ("held out", "base model"):
        assert (
            leaks[group, 200]["secrets"]
            == leaks[group, 200]["exact"]["value"]
            == leaks[group, 200]["bleu"]["value"]
            == 0
        )
    assert leaks["held out", 200]["boilerplate"] > leaks["base model", 200]["boilerplate"]
    assert [stage["round"] for stage in found["rounds"]] == [1, 2]
    assert found["rounds"][1]["loss"] == found["final"]["loss"] < found["base"]["loss"]


def test_too_few_records_is_no_pass(recited, command):
    code, out, error = command("audit", recited, "--part", "membership", "--max-auc", "0.9", "--out", "few")
    assert (code, "too few for a conclusion" in out, "inconclusive" in error) == (1, True, True)
    run = silotune.run(recited / "job.toml", overrides=["training.local_steps=1"], out="brief").folder
    code, _, error = command("audit", run, "--max-leak", "0.1")
    assert (code, "too few records to tell" in error) == (1, True)
    assert command("audit", run, "--max-leak", "0.9")[0] == 0


def test_an_overfitted_classifier_is_caught_by_every_attack(overfitted, command):
    code, out, error = command("audit", overfitted, "--max-auc", "0.56", "--json")
    assert (code, "The gate is failed" in error) == (1, True)
    audit = json.loads((overfitted / "audit.json").read_text())
    assert audit == json.loads(out)
    assert [audit["membership"][name]["auc"] > 0.6 for name in ("loss", "calibrated", "shadow")] == [True] * 3
    assert audit["blind"]["auc"] == pytest.approx(0.5, abs=0.1)


def test_with_both_groups_unseen_the_attacks_find_nothing(overfitted, tmp_path):
    files = {key: write_noise(tmp_path / f"{key}.csv") for key in ("members", "non_members")}
    result = silotune.audit(overfitted, **files, overrides=["audit.max_auc=0.62"], out=tmp_path / "out")
    assert [found.auc for found in result.audit.membership.values()] == pytest.approx([0.5] * 3, abs=0.07)
    assert result.audit.verdict == "passed"
    assert "Membership inference" in result.report.read_text()


def test_groups_that_differ_in_kind_decide_nothing(tmp_path, model_of):
    job = jobs.write_generation_job(tmp_path, model_of("gpt2"), sites=["north"], patients=120, rounds=1)
    rows = "".join(f"x{at},mild rest,call the doctor today\n" for at in range(120))
    (tmp_path / "north-test.csv").write_text(f"patient,note,triage\n{rows}")
    run = silotune.run(job, out=tmp_path / "run").folder
    audit = silotune.audit(run, overrides=["audit.max_auc=0.55", "audit.shadows=0", 'audit.parts=["membership"]']).audit
    assert (audit.verdict, list(audit.membership)) == ("inconclusive", ["loss", "calibrated"])
    assert "differ in kind" in audit.reasons[0]


def test_dp_sgd_hides_the_same_members(tmp_path, model_of):
    job = noise_job(tmp_path, model_of("bert"), privacy={"epsilon": 1.0}, training={"local_steps": 10})
    audit = silotune.audit(silotune.run(job, out=tmp_path / "run").folder, overrides=["audit.shadows=2"]).audit
    assert max(found.auc for found in audit.membership.values()) < 0.62
    (bound,) = audit.epsilon
    assert bound.lower < bound.claimed == 1 < bound.control


def test_a_hospital_audits_the_adapter_that_it_received_and_spends_nothing(tmp_path, model_of, command):
    model, columns = model_of("gpt2"), {"label": None, "text": "{note}", "canaries": CANARIES | {"seed": 7}}
    site = jobs.write_hospital(tmp_path / "north", "north", model, datasets={"default": columns})
    job = jobs.write_remote_job(tmp_path, model, ["north"], task="generation", labels=None, rounds=1)
    jobs.Federation([site]).run_job(job, tmp_path / "run")
    assert "Audit the adapter at one of them" in command("audit", tmp_path / "run")[2]
    received, ledger = (
        shutil.copytree(tmp_path / "run/adapter", tmp_path / "received"),
        Ledger(site.with_name("ledger.sqlite")),
    )
    assert "--site" in command("audit", received)[2]

    before, sets = ledger.events("ward"), ["audit.records=20", "audit.continuation=8", "audit.prefixes=[2]"]
    audit = silotune.audit(received, site=site, overrides=sets).audit
    assert [(x.group, x.exact.of > 0) for x in audit.memorization.final.records] == [("once", True), ("held out", True)]
    assert [leak.exact.of for leak in audit.memorization.final.canaries] == [2, 2, 4]
    assert [(bound.sites, bound.claimed) for bound in audit.epsilon] == [(["north"], 2.0)]
    assert ledger.events("ward") == before
    assert not [*received.glob("audit*"), *(tmp_path / "run").glob("audit*")]
    kept = "".join(path.read_text() for path in (tmp_path / "north/audit").glob("*.*ml")) + audit.model_dump_json()
    assert "Canaries" in kept
    assert not [word for word in ("severe", "notes-1") if word in kept]


@pytest.fixture
def received(tmp_path, model_of):
    """A hospital's site file, and the adapter of a run that it took part in."""
    site = jobs.write_hospital(tmp_path / "north", "north", model_of("bert"))
    jobs.Federation([site]).run_job(
        jobs.write_remote_job(tmp_path, model_of("bert"), ["north"], rounds=1), tmp_path / "run"
    )
    # An operator who changes the files can change their checksums too.
    (tmp_path / "run/adapter/SHA256SUMS").unlink()
    return site, tmp_path / "run/adapter"


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda site, at: shutil.copy(at / "adapter_model.safetensors", at / "weight_changes.safetensors"), "another"),
        (lambda site, at: edit_json(at / "adapter_config.json", lambda d: d.update(lora_alpha=400)), "lora_alpha"),
        (lambda site, at: edit_json(at / "adapter_config.json", lambda d: d.update(use_rslora=True)), "use_rslora"),
        (lambda site, at: edit_json(at / "silotune.json", lambda d: d.update(run="f" * 32)), "no record of training"),
        (lambda site, at: jobs.write_notes(site.with_name("notes.csv"), seed=1), "has changed since"),
    ],
)
def test_a_hospital_does_not_audit_one_thing_and_release_another(received, spoil, reason):
    spoil(*received)
    with pytest.raises(InputError, match=reason):
        silotune.audit(received[1], site=received[0])


def test_the_job_comes_from_the_hospitals_ledger_and_not_from_the_operator(received):
    site, adapter = received
    edit_json(adapter / "silotune.json", lambda d: d["recipe"].update(model="another", privacy={"mechanism": "none"}))
    audit = silotune.audit(adapter, site=site).audit
    assert (audit.model != "another", len(audit.epsilon)) == (True, 1)
    assert audit.weights_sha256 == hashlib.sha256((adapter / "adapter_model.safetensors").read_bytes()).hexdigest()


def test_a_real_site_refuses_full_fine_tuning_a_guessable_seed_and_a_job_that_would_cut_its_canaries(
    tmp_path, model_of
):
    model, changes = model_of("gpt2"), {"task": "generation", "labels": None, "privacy": PLAIN}
    data = {"default": {"label": None, "canaries": CANARIES | {"seed": 7}}}
    site = jobs.write_hospital(tmp_path / "north", "north", model, policy={"mechanisms": ["none"]}, datasets=data)
    for at, (training, rule) in enumerate([({"mode": "full"}, "full_fine_tuning"), ({"max_length": 20}, "canaries")]):
        job = jobs.write_remote_job(tmp_path, model, ["north"], training=training, **changes)
        with pytest.raises(InputError, match=f"under the rule {rule}"):
            jobs.Federation([site]).run_job(job, tmp_path / f"run-{at}")
    site.write_text(site.read_text().replace("seed = 7", ""))
    with pytest.raises(InputError, match="cannot guess"):
        load_toml(site, Site)


def test_a_held_out_file_that_was_trained_on_has_no_non_members(overfitted, tmp_path):
    members = overfitted.with_name("north.csv")
    (tmp_path / "copy.csv").write_text(members.read_text().replace("north-", "other-"))
    files = {"members": members, "non_members": tmp_path / "copy.csv"}
    audit = silotune.audit(overfitted, **files, overrides=["audit.max_auc=0.6"], out=tmp_path / "out").audit
    assert (audit.verdict, audit.members) == ("inconclusive", 0)


def test_a_small_site_that_leaks_is_not_hidden_by_a_large_one_nor_one_that_was_not_attacked():
    generator = np.random.default_rng(0)
    small, large = generator.normal(size=(2, 200)) + np.array([[2], [0]]), generator.normal(size=(2, 4000))
    everyone = {"loss": inference(*np.hstack([small, large]))}
    assert everyone["loss"].auc_high < 0.56

    def verdict(**scores):
        found = {n: SiteMembership(members=1, attacks={"loss": inference(*x)}, blind=None) for n, x in scores.items()}
        given = {"sites": ["small", "large"], "membership": everyone, "membership_by_site": found}
        return judged(Audit(settings=Auditing(max_auc=0.56), model="m", **given)).verdict

    assert [verdict(small=small, large=large), verdict(large=large), verdict(small=large, large=large)] == [
        "failed",
        "inconclusive",
        "passed",
    ]


def test_a_model_that_overflows_is_no_pass(overfitted, tmp_path, command):
    run = shutil.copytree(overfitted, tmp_path / "run")
    file = run / "adapter/adapter_model.safetensors"
    file.with_name("SHA256SUMS").unlink()
    save_file({name: value * (1e25 if ".lora_" in name else 1) for name, value in load_file(file).items()}, file)
    code, _, error = command("audit", run, "--max-auc", "0.6")
    assert (code, "not finite" in error) == (1, True)
    assert "without its run" in command("audit", shutil.copytree(overfitted / "adapter", run / "other"))[2]


def test_a_comparison_audits_each_arm_once(tmp_path, model_of, command):
    changes = {"canaries": CANARIES, "audit": PROBE | {"parts": ["memorization"], "prefixes": [10]}, "rounds": 1}
    job = jobs.write_generation_job(tmp_path, model_of("gpt2"), patients=4, **changes)
    arguments = ["compare", job, "--arm", "job", "--arm", "pooled", "--arm", "base", "--audit", "--out", "study"]
    arguments += ["--set", "evaluation.metrics=['label_accuracy']"]
    code, out, _ = command(*arguments)
    assert (code, "pooled: audit" in out, "Canaries" in out) == (0, True, True)
    audits = json.loads((tmp_path / "study/comparison.json").read_text())["audits"]
    # Pooling keeps each site's own canaries, so the base model finds them just as hard.
    job, pooled = (audits[arm]["memorization"]["base"]["canaries"] for arm in ("job", "pooled"))
    assert job[0]["secret_loss"] == pooled[0]["secret_loss"]
    assert job[0]["exact"]["of"] == 8
    assert audits["job"]["memorization"]["final"]["label_accuracy"] is not None
    assert "audit" not in command(*arguments)[1].partition("\n\n")[0]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--members", "a.csv"], "both --members and --non-members"),
        (["--members", "a.csv", "--non-members", "b.csv"], "--out"),
        (["--members", "a.csv", "--non-members", "b.csv", "--out", "x"], "a.csv"),
        (["--part", "membrship"], "membership"),
        (["--max-auc", "0.4"], "max_auc"),
        (["--set", "rounds=3"], "unknown key 'rounds'"),
        (["--out", ".."], "neither empty nor an earlier audit"),
    ],
)
def test_bad_input_gets_one_message(overfitted, command, arguments, reason):
    code, _, error = command("audit", overfitted, *arguments)
    assert (code, reason in error, error.count("\n")) == (2, True, 1)


def test_a_changed_file_and_a_canary_that_would_be_cut_are_refused(tmp_path, model_of):
    job = jobs.write_generation_job(tmp_path, model_of("gpt2"), rounds=1)
    with pytest.raises(InputError, match=r"Lower `canaries\.words`"):
        silotune.plan(job, overrides=["canaries.words=500"])
    run = silotune.run(job, out=tmp_path / "run").folder
    jobs.write_notes(tmp_path / "north.csv", seed=1)
    with pytest.raises(InputError, match="has changed since the run began"):
        silotune.audit(run)
