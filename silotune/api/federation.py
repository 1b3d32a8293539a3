"""The operator's and the ops team's side of a real federation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from silotune.deploy.coordinator import CoordinatorFolder
from silotune.deploy.submissions import RunState, Submissions
from silotune.deploy.supervisor import LogFormat
from silotune.errors import InputError
from silotune.io.files import full_path, load_toml
from silotune.progress import Watcher, watching
from silotune.runtime.control import Control, Node, key_bytes
from silotune.runtime.pruning import prune
from silotune.schema.deployment import Answers, Card
from silotune.schema.run import Summary
from silotune.schema.spec import SHORT
from silotune.server_app.jobs import at_real_sites, load_job

if TYPE_CHECKING:
    from silotune.api.counting import StatsResult


@dataclass(frozen=True)
class FederationStatus:
    sites: list[Node]
    runs: list[RunState]
    certificate_days: int


class Federation:
    """A real federation's coordinator, given by the folder that `create` made for it.

    Every method except `create`, `up`, `renew` and `fetch` needs its services to be running.
    """

    def __init__(self, folder: str | Path = ".") -> None:
        self._folder = CoordinatorFolder(full_path(folder))
        self.folder, self.invitation = self._folder.path, self._folder.invitation

    @staticmethod
    def create(
        folder: str | Path, address: str, *, listen: str | None = None, control_port: int = 8000
    ) -> "Federation":
        """Make the CA, certificates, connection settings and compose file. Hospitals will connect to `address`."""
        return Federation(CoordinatorFolder.create(full_path(folder), address, listen, control_port).path)

    def up(self, log_format: LogFormat = "text") -> None:
        """Run the compose file's services as local processes, until a signal."""
        self._folder.up(log_format)

    def admit(self, card: str | Path) -> str:
        """Let the holder of this card's key connect, as the site that it names. Returns that name."""
        given = load_toml(full_path(card), Card)
        try:
            key = load_ssh_public_key(given.node_key.encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, EllipticCurvePublicKey):
            raise InputError(f"`node_key` in {card} is no ECDSA key in OpenSSH's format. Ask for the card again.")
        for node in self._control.nodes():
            same = node.name.casefold() == given.name.casefold(), node.key == key_bytes(key)
            if all(same):
                return given.name
            if any(same):
                raise InputError(
                    f"'{node.name}' is admitted with this {'name' if same[0] else 'key'}. Revoke it first."
                )
        self._control.register(given.name, key)
        return given.name

    def revoke(self, site: str) -> None:
        """Shut a site's key out, from its next call on. That key cannot be admitted again."""
        nodes = [node for node in self._control.nodes() if site in (node.name, str(node.id))]
        if not nodes:
            raise InputError(f"No site '{site}' is admitted. `silotune federation status` shows those that are.")
        self._control.unregister(nodes[0])

    def status(self) -> FederationStatus:
        """List the admitted sites, the runs, and the days until the certificates expire."""
        sites = sorted(self._control.nodes(), key=lambda node: node.name)
        return FederationStatus(sites, self._submissions.states(), self._folder.days_left())

    def ask(self, job: str | Path, *, data_root: str | Path | None = None, overrides: Sequence[str] = ()) -> Answers:
        """Ask each site whether it would accept the job. That lists it there for approval, and spends nothing."""
        return self._submissions.ask(load_job(job, data_root, overrides))

    def stats(
        self,
        job: str | Path,
        *,
        epsilon: float | None = None,
        data_root: str | Path | None = None,
        overrides: Sequence[str] = (),
        out: str | Path | None = None,
        watcher: Watcher | None = None,
    ) -> "StatsResult":
        """Noisy counts of the labels, usable rows and lengths at the real sites. It waits for their approval, and each
        is charged `epsilon`."""
        from silotune.api.counting import saved, stats_folder
        from silotune.server_app.stats import EPSILON, counting_spec, stats_job

        counted = stats_job(at_real_sites(load_job(job, data_root, overrides)), EPSILON if epsilon is None else epsilon)
        folder = stats_folder(out, Path(job).stem)
        if watcher:
            digest = counting_spec(counted.spec()).digest[:SHORT]
            watcher.waiting(f"Asking the sites for the statistics {digest}. This waits until each has approved them.")
        return saved(self._submissions.stats(counted), folder)

    def submit(
        self,
        job: str | Path,
        *,
        name: str | None = None,
        data_root: str | Path | None = None,
        overrides: Sequence[str] = (),
    ) -> str:
        """Start a run at the real sites, whatever files the job has for simulating them. Returns the run's name."""
        return self._submissions.submit(load_job(job, data_root, overrides), name, Path(job).stem)

    def follow(self, name: str, watcher: Watcher | None = None) -> Summary:
        """Wait for a run. Raises `RunError` unless it completes."""
        with watching(watcher):
            return self._submissions.follow(name)

    def stop(self, name: str) -> None:
        """Stop a run. It can be resumed, and what the sites have spent stays spent."""
        self._submissions.stop(name)

    def resume(self, name: str) -> None:
        """Go on from the last finished round; or send a finished run's adapter to the sites that missed it."""
        self._submissions.resume(name)

    def fetch(self, name: str, out: str | Path) -> Path:
        """Copy out a completed run's folder."""
        return self._submissions.fetch(name, full_path(out))

    def run_folder(self, name: str) -> Path:
        """The folder in which the coordinator keeps this run."""
        return self._folder.server / "runs" / name

    def renew(self) -> list[str]:
        """Issue new certificates from the same CA, and rewrite the files that follow from federation.toml.

        Restart the services afterwards. Returns notes for the user on anything else that it did.
        """
        return self._folder.renew()

    def prune(self) -> int:
        """Remove every message and tensor from the SuperLink's database. Returns the bytes freed."""
        if not all(run.finished for run in self._control.runs().values()):
            raise InputError("A run is under way, and needs its messages. Wait for it, or stop it.")
        return prune(self._folder.database)

    @cached_property
    def _control(self) -> Control:
        return Control(self._folder.settings.control_port, self._folder.ca, self._folder.is_up)

    @cached_property
    def _submissions(self) -> Submissions:
        return Submissions(self._folder, self._control)
