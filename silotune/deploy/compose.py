"""The compose files. Each service works in its own folder, so its command also runs outside a container."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from silotune import __version__
from silotune.deploy.certificates import CA, CERTIFICATE, KEY
from silotune.schema.deployment import RECORDS, Coordinator, split_address

FILE, WORK = "compose.yaml", "/work"
SECRET, DATABASE = "exec.secret", "state.db"
IMAGE_USER = (10001, 10001)
DEMO = Coordinator(address="127.0.0.1:8443", listen="127.0.0.1:8443")
DEMO_SITES = ("north", "harbour", "valley")

Service = dict[str, Any]
User = tuple[int, int]

_MODELS = "models:/cache"


def service_user() -> User:
    """Secrets have mode 0600, so a service runs as their owner, who is never root."""
    return IMAGE_USER if os.geteuid() == 0 else (os.geteuid(), os.getegid())


def hand_over(folder: Path) -> None:
    """Give what root has made to the services' user."""
    if os.geteuid() == 0:
        for path in (folder, *folder.rglob("*")):
            os.chown(path, *IMAGE_USER, follow_symlinks=False)


def coordinator_file(coordinator: Coordinator, user: User) -> str:
    services = _coordinator_services(coordinator, user)
    for name, service in services.items():
        service["volumes"] = [f"./{name}:{WORK}", *service.get("volumes", ())]
    note = "The coordinator. On the host's network, the SuperLink listens on 127.0.0.1 and only the gateway is public."
    return _document(note, services)


def hospital_file(user: User, read_only: Sequence[Path], gpu: bool, writable: Sequence[Path] = ()) -> str:
    """The folders are those outside the site's own: of its data and models, and of its ledger and log."""
    outside = {str(folder).replace("$", "$$"): folder in read_only for folder in (*read_only, *writable)}
    mounts = [{"type": "bind", "source": at, "target": at, "read_only": fixed} for at, fixed in outside.items()]
    site = _site_service(user) | {"volumes": [f".:{WORK}:ro", f"./state:{WORK}/state", _MODELS, *mounts]}
    if gpu:
        devices = [{"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}]
        site["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    note = "A hospital. It listens on no port. The ledger is in ./state, which `docker compose down -v` leaves alone."
    return _document(note, {"site": site})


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
    return _document("A whole federation on one machine, with three synthetic clinics.", services, ["demo"])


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
    services["serverapp"]["environment"] |= {RECORDS: "records", "NO_PROXY": "127.0.0.1"}
    for name, service in services.items():
        service["network_mode"] = "host"
        if name != "superlink":
            service["depends_on"] = {"superlink": {"condition": "service_healthy"}}
    return services


def _site_service(user: User) -> Service:
    return _service(user, ["silotune", "site", "start"], ["silotune", "site", "status"])


def _service(user: User, command: list[str], health: list[str]) -> Service:
    return {
        "image": f"${{SILOTUNE_IMAGE:-silotune:{__version__}}}",
        "pull_policy": "never",
        "command": command,
        "working_dir": WORK,
        "user": f"{user[0]}:{user[1]}",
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


def _document(note: str, services: dict[str, Service], volumes: Sequence[str] = ()) -> str:
    document = {"services": services, "volumes": {name: {} for name in (*volumes, "models")}}
    return f"# {note}\n{yaml.dump(document, Dumper=_Plain, sort_keys=False, default_flow_style=None, width=110)}"
