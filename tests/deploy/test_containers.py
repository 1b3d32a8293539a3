"""The compose files and the advice on GPUs. No engine runs them here."""

import grp
import json
import os
import pwd
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

import silotune
from silotune.deploy import checkup, compose, coordinator, site_folder
from silotune.deploy.gpu import compiler_fault, gpu_fault
from silotune.deploy.mounts import mounts_of
from silotune.schema.site import Site

COMPOSE = shutil.which("docker-compose")
OWN = {("/work", ".", True), ("/work/state", "./state", False)}


def site_with(dataset=(), models=("org/name",), **keys):
    default = {"train": "notes.csv", "population": "all", "size": 9, "unit": "id"} | dict(dataset)
    return Site.model_validate(
        {"name": "north", "ledger": "state/ledger.sqlite", "adapters": "state/adapters"}
        | {"policy": {"models": list(models)}, "populations": {"all": {"epsilon": 1.0}}}
        | {"datasets": {"default": default}, **keys}
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("keys", "state"):
        (tmp_path / "north" / name).mkdir(parents=True)
    (tmp_path / "north/keys/node.key").touch()
    return tmp_path / "north"


def mounted(site, folder, user=compose.IMAGE_USER):
    return {(mount.target, mount.source, mount.read_only) for mount in mounts_of(site, folder, user)}


def service(folder, name="site"):
    return yaml.safe_load((folder / "compose.yaml").read_text())["services"][name]


@pytest.mark.parametrize(
    ("name", "target", "source"),
    [
        ("/srv/exports/notes.csv", "/srv/exports/notes.csv", "/srv/exports/notes.csv"),
        ("../notes.csv", "/notes.csv", "{root}/notes.csv"),
        ("../exports/notes.csv", "/exports/notes.csv", "{root}/exports/notes.csv"),
        ("~/notes.csv", "/tmp/notes.csv", "{root}/home/notes.csv"),
        *((name, None, None) for name in ("notes.csv", "data/notes.csv", "~notes.csv", "hf:org/name")),
    ],
)
@pytest.mark.parametrize("key", ["train", "test", "rows", "join"])
def test_a_file_is_mounted_alone_and_read_only_where_the_container_looks(folder, key, name, target, source):
    site = site_with({key: {"file": name, "on": "id"} if key == "join" else name})
    assert mounted(site, folder) == OWN | ({(target, source.format(root=folder.parent), True)} if target else set())


def test_a_detoxify_checkpoint_comes_with_its_encoders_files(folder):
    for name in ("toxic.ckpt", "config.json", "notes.csv"):
        (folder.parent / name).touch()
    found = mounted(site_with(scorer_paths={"detoxify": "../toxic.ckpt"}), folder) - OWN
    assert {target for target, _, _ in found} == {"/toxic.ckpt", "/config.json"}


def test_what_is_written_is_writable_wherever_it_is(folder):
    assert mounted(site_with(ledger="ledger.sqlite", adapters="adapters"), folder) == {("/work", ".", False)}
    assert mounted(site_with(log="../audit/log.jsonl", adapters="got"), folder) == OWN | {
        ("/audit", f"{folder.parent}/audit", False),
        ("/work/got", "./got", False),
    }


def test_links_lead_somewhere_in_the_container_too(folder):
    hub, exports = folder.parent / "hub", folder.parent / "exports"
    for each in (hub / "snapshots/1", hub / "blobs", exports):
        each.mkdir(parents=True)
    (hub / "snapshots/1/config.json").symlink_to("../../blobs/abc")
    (folder / "data").symlink_to("../exports")
    (exports / "latest.csv").symlink_to("march.csv")
    site = site_with({"train": "data/latest.csv"}, ["/unused"], model_folders={"/unused": str(hub / "snapshots/1")})
    assert mounted(site, folder) == OWN | {
        ("/exports/latest.csv", f"{exports}/march.csv", True),
        *((f"{hub}/{name}", f"{hub}/{name}", True) for name in ("snapshots/1", "blobs/abc")),
    }


@pytest.mark.parametrize(
    "dataset",
    [
        {"train": "../cache"},
        {"train": ".."},
        {"train": "../a.csv", "test": "../../a.csv"},
        {"train": "~root/a.csv"},
        {"train": "loop"},
    ],
)
def test_a_path_that_no_container_can_show_is_refused_and_the_file_is_kept(folder, dataset):
    (folder / "loop").symlink_to("loop")
    before = site_folder.write_compose(site_with(), folder).read_text()
    with pytest.raises(silotune.InputError, match=r"whole path|circle"):
        site_folder.write_compose(site_with(dataset), folder)
    assert (folder / "compose.yaml").read_text() == before


def test_a_rewrite_keeps_the_gpu_as_it_was_unless_told(folder):
    found = []
    for gpu in (True, None, False, None):
        site_folder.write_compose(site_with(), folder, gpu=gpu)
        found.append("deploy" in service(folder))
    assert found == [True, True, False, False]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act for another user")
def test_under_sudo_the_service_is_the_keys_owner_with_their_groups_and_home(folder, monkeypatch):
    owner, group = pwd.getpwnam("daemon"), grp.getgrnam("mail").gr_gid
    os.chown(folder / "keys/node.key", owner.pw_uid, owner.pw_gid)
    monkeypatch.setattr(os, "getgrouplist", lambda name, gid: [gid, group] if name == "daemon" else [])
    site_folder.write_compose(site_with({"train": "~/notes.csv"}), folder)
    found = service(folder)
    assert (found["user"], found["group_add"]) == (f"{owner.pw_uid}:{owner.pw_gid}", [str(group)])
    assert found["volumes"][0]["source"] == f"{owner.pw_dir}/notes.csv"
    # No service runs as root, so root's own keys go to the image's user.
    os.chown(folder / "keys/node.key", 0, 0)
    site_folder.write_compose(site_with(), folder)
    assert (service(folder)["user"], (folder / "keys/node.key").stat().st_uid) == ("10001:10001", 10001)


@pytest.fixture
def federation(tmp_path):
    return silotune.Federation.create(tmp_path / "fed", "localhost:8443")


def add_mount(folder, mount):
    document = yaml.safe_load((folder / "compose.yaml").read_text())
    document["services"]["serverapp"]["volumes"].append(mount)
    (folder / "compose.yaml").write_text(yaml.safe_dump(document))


def test_renewal_loses_no_mount_that_was_added_by_hand(federation):
    folder, override = federation.folder, federation.folder / "compose.override.yaml"
    assert (federation.renew(), override.exists()) == ([], False)
    add_mount(folder, "/srv/a:/srv/a:ro")
    assert "compose.override.yaml" in federation.renew()[0]
    assert federation.renew() == []
    add_mount(folder, "/srv/b:/srv/b:ro")
    with pytest.raises(silotune.InputError, match="would be lost"):
        federation.renew()
    assert yaml.safe_load(override.read_text()) == {"services": {"serverapp": {"volumes": ["/srv/a:/srv/a:ro"]}}}
    assert "/srv/b:/srv/b:ro" in service(folder, "serverapp")["volumes"]


@pytest.mark.parametrize(
    ("first", "options", "refused"),
    [
        (1024, ["--address", "example.org:443"], True),
        (1024, ["--address", "example.org:8443", "--control-port", "800"], True),
        (1024, ["--address", "example.org:443", "--listen", "0.0.0.0:8443"], False),
        (443, ["--address", "example.org:443"], False),
    ],
)
def test_a_port_that_only_root_can_bind_is_refused(command, tmp_path, monkeypatch, first, options, refused):
    (tmp_path / "first").write_text(f"{first}\n")
    monkeypatch.setattr(coordinator, "_FIRST_USER_PORT", tmp_path / "first")
    code, _, error = command("federation", "init", "fed", *options)
    assert (code, "only root" in error, (tmp_path / "fed").exists()) == (2 * refused, refused, not refused)


@pytest.mark.skipif(not COMPOSE, reason="docker-compose is not installed")
def test_compose_itself_reads_the_files_as_they_are_meant(folder, federation):
    def config(place, *options):
        environment = {"HTTPS_PROXY": "http://127.0.0.1:3128", "HOME": str(folder)}
        command = [COMPOSE, *options, "config", "--format", "json"]
        return json.loads(subprocess.check_output(command, cwd=place, env=environment))["services"]

    for file in (Path(__file__).parents[2] / "docker").glob("compose.*.yaml"):
        assert config(folder, "-f", file)
    site_folder.write_compose(site_with({"train": "../notes: 1.csv"}), folder, gpu=True)
    add_mount(federation.folder, "/srv/a:/srv/a:ro")
    federation.renew()
    for place in (folder, federation.folder):
        (place / ".env").write_text("HF_TOKEN=made-up\n")
    services = config(folder) | config(federation.folder)
    for name, found in services.items():
        given = [found["environment"].get(key) for key in ("HF_TOKEN", "HTTPS_PROXY", "HF_HUB_OFFLINE")]
        assert given == (["made-up", "http://127.0.0.1:3128", None] if name in ("site", "serverapp") else [None] * 3)
    assert {each["target"]: (each["source"], each.get("read_only", False)) for each in services["site"]["volumes"]} == {
        "/notes: 1.csv": (f"{folder.parent}/notes: 1.csv", True),
        "/work": (str(folder), True),
        "/work/state": (f"{folder}/state", False),
        "/cache": ("models", False),
    }
    assert [each["target"] for each in services["serverapp"]["volumes"]] == ["/work", "/cache", "/srv/a"]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A stand-in for nvidia-smi, alone on the path."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def lists(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return lists


@pytest.mark.parametrize(
    ("listed", "cuda", "words"),
    [
        ("580.65.06, 9.0", "13.0", None),
        ("580.65.06, 7.5", "13.0", None),
        ("535.183.01, 7.0", "12.6", None),
        ("No devices were found", "13.0", None),
        ("570.86.15, 8.0", "13.0", "driver 580 or later, and this is 570. Upgrade the driver, or install"),
        ("515.43.04, 8.0", "13.0", "this is 515. Upgrade the driver."),
        ("580.65.06, 7.0", "13.0", "No driver mends that"),
        ("535.183.01, 6.1", "12.9", "No driver mends that"),
        ("580.65.06, 9.0", None, "default build"),
        ("580.65.06, 7.0", None, "CUDA 12.6"),
    ],
)
def test_the_advice_fits_the_driver_the_card_and_the_build(driver, listed, cuda, words):
    assert gpu_fault(cuda) is None
    driver(listed)
    assert words in gpu_fault(cuda) if words else gpu_fault(cuda) is None


def test_check_warns_of_an_old_driver_and_of_a_missing_compiler(driver, folder, monkeypatch):
    def device(name):
        found = checkup.checkup(site_with(models=(), compute={"device": name}), folder / "site.toml")
        return [(each.level, "driver 580" in each.text) for each in found if each.topic == "device"]

    driver("535.183.01, 8.0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device("auto") == [("warning", True), ("ok", False)]
    assert (device("cuda"), device("cpu")) == ([("problem", True)], [("ok", False)])
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("TORCH_DISABLE_NATIVE_JIT", "0")
    assert "no C compiler" in compiler_fault()
    monkeypatch.setenv("TORCH_DISABLE_NATIVE_JIT", "1")
    assert compiler_fault() is None
