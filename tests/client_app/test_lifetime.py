"""The lifetime's line names all that it rests on, also after the ledger has been restored."""

import shutil

import pytest

from silotune import Hospital
from tests import jobs
from tests.client_app.operator import Operator

POWERDP = {"strategy": "fedpower", "privacy": {"mechanism": "powerdp"}}
POLICY = {"mechanisms": ["dp-sgd", "powerdp"], "evaluation": "releasable"}
CASES = [("train", POWERDP, "only if the server was honest"), ("evaluate", {}, "exact scores have left")]


def conditions(site):
    return " ".join(Hospital(site).ledger().populations["ward"].conditions)


def test_dp_sgd_and_noisy_scores_bring_no_condition(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy={"evaluation": "noisy"})
    assert [operator.send(kind).kind for kind in ("evaluate", "train")] == ["evaluated", "trained"]
    assert conditions(operator.site) == ""


@pytest.mark.parametrize(("kind", "job", "words"), CASES)
def test_a_condition_is_printed_and_survives_a_restore_from_the_log(tmp_path, model_of, command, kind, job, words):
    operator = Operator(tmp_path, model_of("bert"), policy=POLICY)
    operator.send("query")
    shutil.copy(operator.ledger.path, tmp_path / "older")
    operator.send(kind, job=job)
    assert words in command("site", "ledger", "--site", operator.site)[1]
    shutil.copy(tmp_path / "older", operator.ledger.path)
    Hospital(operator.site).restore()
    assert words in conditions(operator.site)


def test_the_servers_record_brings_the_conditions_back_when_the_log_is_lost_too(tmp_path, model_of):
    site = jobs.write_hospital(tmp_path / "north", "north", model_of("bert"), policy=POLICY)
    shutil.copytree(site.parent, tmp_path / "older")
    jobs.Federation([site]).run_job(
        jobs.write_remote_job(tmp_path, model_of("bert"), ["north"], **POWERDP), tmp_path / "run"
    )
    older = Hospital(tmp_path / "older")
    older.restore(record=tmp_path / "run/records/north.json")
    assert all(words in conditions(older.file) for _, _, words in CASES)
    assert [run.mechanisms for run in older.ledger().runs] == [["powerdp"]]
