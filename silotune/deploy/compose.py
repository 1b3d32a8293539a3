"""The compose files. Each service works in its own folder, so its command also runs outside a container."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from silotune import __version__
from silotune.deploy.certificates import CA, CERTIFICATE, KEY
from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.schema.deployment import RECORDS, Coordinator, split_address

FILE, OVERRIDE = "compose.yaml", "compose.override.yaml"
WORK, HOME = "/work", "/tmp"
"""In the image."""
SECRET, DATABASE = "exec.secret", "state.db"
DEMO = Coordinator(address="127.0.0.1:8443", listen="127.0.0.1:8443")
DEMO_SITES = ("north", "harbour", "valley")

Service = dict[str, Any]

_MODELS = "models:/cache"
_REWRITTEN = f"Silotune rewrites this file. Put your own changes in {OVERRIDE}, which Compose merges with it."
# Compose takes a variable with no value from the shell or from .env, and otherwise leaves it unset.
_FROM_HOST = dict.fromkeys(
    ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_ENDPOINT", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")
)
_LOOPBACK = dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1")


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    """The supplementary ones, which Docker would drop."""
    home: str | None = None
    """On the host."""


IMAGE_USER = User(10001, 10001)


@dataclass(frozen=True, order=True)
class Mount:
    target: str
    source: str
    """Absolute, or from the compose file's folder."""
    read_only: bool = True


def user_for(secret: Path) -> User:
    """Secrets have mode 0600, so a service runs as their owner, whoever asks. Root's are for `hand_over`."""
    owner = secret.stat()
    if owner.st_uid in (0, IMAGE_USER.uid):
        return IMAGE_USER
    groups, home = set(os.getgroups() if owner.st_uid == os.geteuid() else ()), None
    with suppress(KeyError):  # An id need not have an account.
        account = pwd.getpwuid(owner.st_uid)
        groups, home = groups | {*os.getgrouplist(account.pw_name, account.pw_gid)}, account.pw_dir
    return User(owner.st_uid, owner.st_gid, tuple(sorted(groups - {owner.st_gid})), home)


def hand_over(folder: Path, user: User = IMAGE_USER) -> None:
    """Give what root has made to the services' user."""
    if os.geteuid() == 0:
        for path in (folder, *folder.rglob("*")):
            os.chown(path, user.uid, user.gid, follow_symlinks=False)


def coordinator_file(coordinator: Coordinator, user: User) -> str:
    services = _coordinator_services(coordinator, user)
    for name, service in services.items():
        service["volumes"] = [f"./{name}:{WORK}", *service.get("volumes", ())]
    note = "The coordinator. On the host's network, the SuperLink listens on 127.0.0.1 and only the gateway is public."
    return _document([note, _REWRITTEN], services)


def hospital_file(user: User, mounts: Sequence[Mount], gpu: bool, console: bool = False) -> str:
    binds = [
        {
            "type": "bind",
            "source": mount.source.replace("$", "$$"),
            "target": mount.target.replace("$", "$$"),
            "read_only": mount.read_only,
            # Otherwise Docker may make a folder, owned by root, where a file is missing.
            "bind": {"create_host_path": False},
        }
        for mount in mounts
    ]
    site = _site_service(user) | {"volumes": [*binds, _MODELS]}
    if gpu:
        devices = [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]
        site["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    if console:
        # A container's own loopback cannot be reached, and a published port would have to listen on all addresses.
        site["network_mode"] = "host"
    ports = "It listens only for its console." if console else "It listens on no port."
    note = f"A hospital. {ports} The ledger is in ./state, which `docker compose down -v` leaves alone."
    return _document([note, _REWRITTEN], {"site": site})


def demo_file() -> str:
    services = _coordinator_services(DEMO, IMAGE_USER)
    folders = {name: f"coordinator/{name}" for name in services} | {name: name for name in DEMO_SITES}
    services |= {name: _site_service(IMAGE_USER) for name in DEMO_SITES}
    prepared = {"setup": {"condition": "service_completed_successfully"}}
    for name, service in services.items():
        inside = ["env", "-C", folders[name]]
        service["command"] = [*inside, *service["command"]]
        service["healthcheck"]["test"][1:1] = inside
        service["depends_on"] = prepared | service.get("depends_on", {})
    once = {"restart": "no", "healthcheck": {"disable": True}}
    services["setup"] = _service(IMAGE_USER, ["silotune", "federation", "demo", "."], []) | once
    services["setup"]["build"] = {"context": "..", "dockerfile": "docker/Dockerfile"}
    script = "cd coordinator && silotune federation admit ../*/card.toml && silotune federation submit ../data/job.toml"
    services["operator"] = _service(IMAGE_USER, ["sh", "-c", script], []) | once
    services["operator"]["depends_on"] = prepared | {"superlink": {"condition": "service_healthy"}}
    for service in services.values():
        service |= {"network_mode": "host", "volumes": [f"demo:{WORK}", _MODELS]}
    for name in ("setup", "operator", *DEMO_SITES):
        services[name]["environment"] |= _FROM_HOST | _LOOPBACK
    return _document(["A whole federation on one machine, with three synthetic clinics."], services, ["demo"])


def reserves_gpu(folder: Path) -> bool | None:
    """Whether the site's compose file does, or None if there is none to read."""
    site = _services_in(folder / FILE).get("site")
    return None if site is None else "deploy" in site


def keep_added_mounts(folder: Path, new: str) -> str | None:
    """Before the compose file is replaced, move the mounts that were added by hand to the override file, and say so."""
    before, override = _services_in(folder / FILE), _services_in(folder / OVERRIDE)
    added = {}
    for name, service in yaml.safe_load(new)["services"].items():
        known = [*service["volumes"], *(override.get(name, {}).get("volumes") or ())]
        if mounts := [mount for mount in before.get(name, {}).get("volumes") or () if mount not in known]:
            added[name] = {"volumes": mounts}
    if not added:
        return None
    said = f"mounts that were added to {' and '.join(added)} in {folder / FILE}"
    if (folder / OVERRIDE).exists():
        raise InputError(f"The {said} would be lost. Move them to {OVERRIDE}, and try again.")
    write_atomically(folder / OVERRIDE, yaml.safe_dump({"services": added}, sort_keys=False).encode())
    return f"The {said} are now in {OVERRIDE}, which is never rewritten."


def _services_in(file: Path) -> dict[str, Service]:
    """A file that is missing or damaged has none."""
    try:
        return {name: {**service} for name, service in yaml.safe_load(file.read_bytes())["services"].items()}
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        return {}


def _coordinator_services(coordinator: Coordinator, user: User) -> dict[str, Service]:
    port, secret = str(coordinator.control_port), ["--superexec-auth-secret-file", SECRET]
    curl = ["curl", "--fail", "--silent", "--noproxy", "*", "--cacert", CA]
    link_is_up = [*curl, f"https://127.0.0.1:{port}/health"]
    superlink = [
        *("flower-superlink", "--host", "127.0.0.1", "--port", port, "--database", DATABASE),
        *("--ssl-ca-certfile", CA, "--ssl-certfile", CERTIFICATE, "--ssl-keyfile", KEY),
        *("--enable-supernode-auth", "--isolation", "process", "--disable-runtime-dependency-installation", *secret),
    ]
    serverapp = ["flower-superexec", "--runtime-api-address", f"127.0.0.1:{port}", "--root-certificates", CA, *secret]
    host, public = split_address(coordinator.listen)
    local = {"0.0.0.0": f"127.0.0.1:{public}", "::": f"[::1]:{public}"}.get(host, coordinator.listen)
    gateway_is_up = [*curl, "--connect-to", f"::{local}", f"https://{coordinator.address}/health"]
    services = {
        "superlink": _service(user, superlink, link_is_up),
        "serverapp": _service(user, serverapp, link_is_up) | {"volumes": [_MODELS]},
        "gateway": _service(user, ["nginx", "-p", ".", "-c", "nginx.conf", "-e", "stderr"], gateway_is_up),
    }
    services["serverapp"]["environment"] |= {RECORDS: "records"} | _FROM_HOST | _LOOPBACK
    for name, service in services.items():
        service["network_mode"] = "host"
        if name != "superlink":
            service["depends_on"] = {"superlink": {"condition": "service_healthy"}}
    return services


def _site_service(user: User) -> Service:
    service = _service(user, ["silotune", "site", "start"], ["silotune", "site", "status"])
    service["environment"] |= _FROM_HOST
    return service


def _service(user: User, command: list[str], health: list[str]) -> Service:
    return {
        "image": f"${{SILOTUNE_IMAGE:-silotune:{__version__}}}",
        "pull_policy": "never",
        "command": command,
        "working_dir": WORK,
        "user": f"{user.uid}:{user.gid}",
        **({"group_add": [str(group) for group in user.groups]} if user.groups else {}),
        "environment": {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"},
        "init": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "restart": "unless-stopped",
        "stop_grace_period": "30s",
        "healthcheck": {"test": ["CMD", *health], "interval": "15s", "timeout": "10s", "start_period": "60s"},
        "logging": {"driver": "local"},
    }


class _Plain(yaml.SafeDumper):
    """No anchors, and a command on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _document(notes: Sequence[str], services: dict[str, Service], volumes: Sequence[str] = ()) -> str:
    document = {"services": services, "volumes": {name: {} for name in (*volumes, "models")}}
    text = yaml.dump(document, Dumper=_Plain, sort_keys=False, default_flow_style=None, width=110)
    return "".join(f"# {note}\n" for note in notes) + text
