"""The coordinator's folder. Each service has one inside it, with only the secrets that it needs."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import tomli_w
from filelock import FileLock, Timeout
from pydantic import ValidationError

from silotune.deploy import compose
from silotune.deploy.certificates import CA, CERTIFICATE, Authority, days_left
from silotune.deploy.gateway import nginx_conf
from silotune.deploy.supervisor import LogFormat, Supervisor, programs_of
from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.files import describe, load_toml, save_toml
from silotune.runtime.app_folder import COORDINATOR_APP, write_app
from silotune.schema.deployment import Coordinator, Invitation, split_address

SETTINGS, CONNECTION = "federation.toml", "silotune"
SERVICES = ("superlink", "serverapp", "gateway")
_FIRST_USER_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")


class CoordinatorFolder:
    def __init__(self, path: Path) -> None:
        if not (path / SETTINGS).is_file():
            raise InputError(f"{path} has no {SETTINGS}. Name the federation's folder with --dir, or make one.")
        self.path, self.settings = path, load_toml(path / SETTINGS, Coordinator)
        self.ca, self.app, self.invitation = path / CA, path / "app", path / "invitation.toml"
        self.server = path / "serverapp"
        """The ServerApp's working folder, at which the paths of a run's config start."""
        self.database = path / "superlink" / compose.DATABASE
        self._ca_key = path / "authority" / "ca.key"
        self._up = path / "up.lock"

    @staticmethod
    def create(path: Path, address: str, listen: str | None, control_port: int) -> "CoordinatorFolder":
        try:
            host, port = split_address(address)
            nearby = {"localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1", "::1": "[::1]"}.get(host, "0.0.0.0")
            listen = listen or f"{nearby}:{port}"
            settings = Coordinator(format=1, address=address, listen=listen, control_port=control_port)
        except ValidationError as error:
            raise InputError(describe(error)) from None
        except ValueError as error:
            raise InputError(str(error)) from None
        if split_address(listen)[1] == control_port:
            raise InputError(f"The gateway and the SuperLink cannot share port {control_port}. Change --control-port.")
        if fault := _privileged_port(settings):
            raise InputError(fault)
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise InputError(f"{path} is not an empty folder, and a new CA would lock every site out. Choose another.")
        path.mkdir(parents=True, exist_ok=True)
        save_toml(path / SETTINGS, settings)
        folder = CoordinatorFolder(path)
        Authority.create(folder._ca_key)
        secret = secrets.token_hex(32).encode()
        for name in ("superlink", "serverapp"):
            write_atomically(path / name / compose.SECRET, secret, secret=True)
        for name in ("jobs", "runs", "records", "answers"):
            (folder.server / name).mkdir()
        folder.renew()
        for name in SERVICES:
            compose.hand_over(path / name)
        return folder

    def up(self, log_format: LogFormat) -> None:
        if os.geteuid() and (fault := _privileged_port(self.settings)):
            raise InputError(fault)
        supervisor, lock = Supervisor(programs_of(self.path / compose.FILE), log_format), FileLock(self._up)

        def ended(_: str) -> None:
            # Nobody should wait for a SuperLink that cannot start.
            if supervisor.keeps_ending("superlink"):
                lock.release(force=True)
            else:
                with suppress(Timeout):
                    lock.acquire(timeout=1)

        try:
            # `is_up` holds it for an instant.
            lock.acquire(timeout=2)
        except Timeout:
            raise InputError(f"The services of {self.path} are running already. Stop them first.") from None
        except OSError as error:
            raise InputError(f"Cannot write {self._up}: {error.strerror}. Run this as the folder's owner.") from None
        try:
            supervisor.run(ended)
        finally:
            lock.release(force=True)

    def is_up(self) -> bool:
        """Whether `up` is running the services, which may still be starting. `docker compose up` waits by itself."""
        # Trying the lock would make the file, perhaps as a user whose files `up` cannot open.
        if not self._up.exists():
            return False
        try:
            with FileLock(self._up, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return False

    def renew(self) -> list[str]:
        """New certificates, and all that follows from federation.toml. Sites need change nothing."""
        authority, settings = Authority(self._ca_key), self.settings
        services = compose.coordinator_file(settings, compose.user_for(self.server))
        notes = [compose.keep_added_mounts(self.path, services), _privileged_port(settings)]
        certificate = authority.certificate()
        authority.issue(self.path / "gateway", [split_address(settings.address)[0]])
        authority.issue(self.path / "superlink", ["127.0.0.1", "localhost"])
        for folder in (self.path, *(self.path / name for name in SERVICES)):
            write_atomically(folder / CA, certificate)
        write_atomically(self.path / "gateway" / "nginx.conf", nginx_conf(settings).encode())
        invitation = Invitation(address=settings.address, ca=certificate.decode())
        write_atomically(self.invitation, tomli_w.dumps(invitation.model_dump(), multiline_strings=True).encode())
        write_app(self.app, {}, COORDINATOR_APP)
        link = {"address": f"127.0.0.1:{settings.control_port}", "root-certificates": str(self.ca)}
        (self.path / "flwr").mkdir(exist_ok=True)
        config = {"superlink": {"default": CONNECTION, CONNECTION: link}}
        write_atomically(self.path / "flwr" / "config.toml", tomli_w.dumps(config).encode())
        write_atomically(self.path / compose.FILE, services.encode())
        return [note for note in notes if note]

    def days_left(self) -> int:
        """Until the first of the servers' certificates expires."""
        try:
            return min(days_left((self.path / name / CERTIFICATE).read_bytes()) for name in ("gateway", "superlink"))
        except (OSError, ValueError):
            raise InputError("A certificate is missing or unreadable. Run `silotune federation renew`.") from None


def _privileged_port(settings: Coordinator) -> str | None:
    """The services are not root, and on the host's network Docker does not lift the host's limit."""
    first = int(_FIRST_USER_PORT.read_text()) if _FIRST_USER_PORT.exists() else 1024
    limit = f"since the services are not root, and on this host only root may listen below {first}"
    if (port := split_address(settings.listen)[1]) < first:
        return (
            f"The gateway cannot listen on port {port}, {limit}. Set `listen` (--listen) to 0.0.0.0:8443 and have the "
            f"firewall forward {port} to it, or run `sysctl net.ipv4.ip_unprivileged_port_start={port}`."
        )
    if settings.control_port < first:
        return f"The SuperLink cannot listen on port {settings.control_port}, {limit}. Raise `control_port`."
    return None
