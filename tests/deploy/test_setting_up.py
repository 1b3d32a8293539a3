import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import silotune
from silotune.deploy.supervisor import Program, Supervisor
from silotune.privacy.keys import node_key
from silotune.runtime.fleet import connection_fault
from tests import jobs
from tests.deploy.cluster import free_port

DOCKER = Path(__file__).parents[2] / "docker"


@pytest.fixture
def init(command, tmp_path, model_of):
    jobs.write_notes(tmp_path / "notes $1.csv")
    command("federation", "init", "fed", "--address", f"127.0.0.1:{free_port()}")
    given = ("--name", "north", "--model", model_of("bert"), "--train", "notes $1.csv", "--size", 40)
    columns = ("--unit", "patient", "--text", "{note}", "--label", "triage", "--invitation", "fed/invitation.toml")
    return lambda *more: command("site", "init", "north", *given, *columns, *more)


def test_a_new_site_is_strict_and_every_secret_is_private(init, tmp_path, model_of):
    assert init()[0] == 0
    policy = silotune.Hospital(tmp_path / "north").site.policy
    assert (policy.approval, policy.approve_up_to, policy.mechanisms) == ("manual", None, ["dp-sgd"])
    assert (policy.evaluation, policy.arithmetic, policy.full_fine_tuning) == ("none", "isolated", False)
    assert (policy.models, policy.scorers, policy.min_cohort) == ([model_of("bert")], [], 3)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    secrets = [path for path in files if b"PRIVATE KEY" in path.read_bytes() or path.suffix in (".secret", ".sqlite")]
    assert len(secrets) == 8
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    assert not {path.name for path in secrets} & {"card.toml", "invitation.toml"}
    volumes = yaml.safe_load((tmp_path / "north/compose.yaml").read_text())["services"]["site"]["volumes"]
    assert {each["source"]: each["read_only"] for each in volumes if isinstance(each, dict)} == {
        ".": True,
        "./state": False,
        f"{tmp_path}/notes $$1.csv": True,
        model_of("bert"): True,
    }


def test_a_log_on_another_disk_and_a_local_model_are_mounted(init, tmp_path, model_of):
    init("--set", "log=/mnt/other/outbound.jsonl")
    volumes = yaml.safe_load((tmp_path / "north/compose.yaml").read_text())["services"]["site"]["volumes"]
    mounts = {each["target"]: each["read_only"] for each in volumes if isinstance(each, dict)}
    assert (mounts["/mnt/other"], mounts[model_of("bert")]) == (False, True)


def test_a_lost_folder_comes_back_from_its_backup(init, command, tmp_path):
    init("--epsilon", "3")
    site = tmp_path / "north"
    before = {name: (site / name).read_bytes() for name in ("site.toml", "card.toml", "compose.yaml", "keys/node.key")}
    silotune.Hospital(site).backup(tmp_path / "backup")
    shutil.rmtree(site)
    code, said, _ = command("site", "restore", tmp_path / "backup", "--site", site)
    assert (code, "--record" in said) == (0, True)
    assert {name: (site / name).read_bytes() for name in before} == before
    assert (site / "state").stat().st_mode & 0o777 == 0o700


def test_init_replaces_nothing_and_leaves_nothing_after_a_mistake(init, command, tmp_path):
    code, _, error = init("--set", "policy.max_rnak=4")
    assert (code, "max_rank" in error, (tmp_path / "north").exists()) == (2, True, False)
    init()
    key = (tmp_path / "north/keys/node.key").read_bytes()
    assert (init()[0], (tmp_path / "north/keys/node.key").read_bytes()) == (2, key)
    assert command("federation", "init", "fed", "--address", "localhost:8443")[0] == 2


@pytest.mark.parametrize("address", ["host", "https://host:1", "host:0", "host:1; root /", "host:8000", "a b:1"])
def test_a_bad_address_is_refused(command, tmp_path, address):
    assert (command("federation", "init", "fed", "--address", address)[0], (tmp_path / "fed").exists()) == (2, False)


def test_check_says_what_to_mend(init, command, tmp_path):
    init("--text", "{notes}", "--set", "compute.device=cuda:9")
    (tmp_path / "north/keys/node.key").chmod(0o644)
    code, output, _ = command("site", "check", "--site", "north")
    problems = "\n".join(line for line in output.splitlines() if line.startswith("problem"))
    assert code == 2
    for words in ("chmod 600", "notes", "cuda:9", "cannot reach 127.0.0.1"):
        assert words in problems
    assert command("site", "status", "--site", "north")[0] == 1


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(init, tmp_path, monkeypatch):
    init()
    monkeypatch.setenv("https_proxy", "ftp://user:hush@127.0.0.1:1")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    folder = tmp_path / "north"
    fault = connection_fault(silotune.Hospital(folder).site.connection, folder / "ca.crt", node_key(folder / "keys"))
    assert ("HTTPS_PROXY" in fault, "hush" in fault) == (True, False)


def test_the_compose_files_are_those_of_the_code_and_none_runs_as_root():
    for name, text in runpy.run_path(DOCKER / "write_examples.py")["examples"]().items():
        assert (DOCKER / name).read_text() == text
        for service in yaml.safe_load(text)["services"].values():
            assert (service["user"], "ports" in service) == ("10001:10001", False)


def test_the_supervisor_restarts_a_program_and_reports_a_failed_one(tmp_path, capsys):
    count = "import pathlib; pathlib.Path('runs').open('a').write('x')"
    wait = "import pathlib, time\nwhile pathlib.Path('runs').stat().st_size < 2: time.sleep(0.1)\nraise SystemExit(3)"
    (tmp_path / "runs").touch()
    programs = [Program("brief", [sys.executable, "-c", count], tmp_path)]
    with pytest.raises(silotune.RunError, match="last failed, with exit code 3"):
        Supervisor([*programs, Program("last", [sys.executable, "-c", wait], tmp_path, once=True)]).run()
    assert "brief ended with code 0, and restarts" in capsys.readouterr().out


def test_a_health_check_does_not_import_pytorch(init, tmp_path):
    init()
    script = "import sys, silotune; silotune.Hospital('north').is_running(); sys.exit('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(DOCKER.parent)}
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=False).returncode == 0
