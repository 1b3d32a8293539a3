"""A hospital's side of a real federation. Whatever needs PyTorch is imported late, so that a health check is quick."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silotune.api.model_lock import model_lock
from silotune.deploy import node, site_folder
from silotune.deploy.supervisor import LogFormat
from silotune.errors import InputError
from silotune.io.files import full_path, load_json, load_toml
from silotune.privacy import keys
from silotune.progress import Watcher, watching
from silotune.schema.deployment import Card
from silotune.schema.evidence import Sent, SiteRecord
from silotune.schema.site import Site
from silotune.schema.study import OwnComparison

if TYPE_CHECKING:
    from silotune.deploy.checkup import Finding
    from silotune.deploy.review import JobRequest, Statement
    from silotune.privacy.approvals import Approvals
    from silotune.privacy.outbound_log import OutboundLog

_MOST_TRIED = 3


def _site_file(site: str | Path) -> Path:
    path = full_path(site)
    return path / site_folder.SITE if path.is_dir() or not (path.suffix or path.exists()) else path


class Hospital:
    """A site file, or the folder that holds one as site.toml."""

    def __init__(self, site: str | Path = ".") -> None:
        self.file = _site_file(site)
        if not self.file.exists():
            raise InputError(
                f"There is no {self.file}. Name the site file with --site. A new site is made with `site init`, and a "
                "lost one with `site restore BACKUP`."
            )
        self.folder, self.site = self.file.parent, load_toml(self.file, Site)

    @staticmethod
    def create(
        folder: str | Path,
        name: str,
        *,
        models: Sequence[str],
        train: str | Path,
        size: int,
        unit: str,
        columns: Mapping[str, str],
        test: str | Path | None = None,
        epsilon: float = 8.0,
        invitation: str | Path | None = None,
        overrides: Sequence[str] = (),
    ) -> "Hospital":
        """Write a strict site.toml, and make the keys and the ledger. `unit` is the column that names the patient, or
        "row"; `size` a round figure for their number; `columns` holds keys of a job's `[data]`."""
        folder, by_row = full_path(folder), unit == "row"
        dataset: dict[str, Any] = {"population": "patients", "size": size, **columns} | (
            {} if by_row else {"unit": unit}
        )
        for key, file in {"train": train, "test": test}.items():
            if file is not None:
                if not (path := full_path(file).resolve()).exists():
                    raise InputError(f"{file} does not exist. Check the path.")
                inside = path.is_relative_to(folder.resolve())
                dataset[key] = str(path.relative_to(folder.resolve()) if inside else path)
        document = {
            "name": name,
            "policy": {"models": list(models)},
            "populations": {"patients": {"epsilon": epsilon, "delta": 1e-5, "unit": "row" if by_row else "patient"}},
            "datasets": {"default": dataset},
        }
        invited = full_path(invitation) if invitation else None
        return Hospital(site_folder.create_site(folder, document, invited, overrides))

    @staticmethod
    def from_backup(backup: str | Path, site: str | Path = ".") -> "Hospital":
        """As `Hospital(site)`, with the backup's site file if there is none. `restore` puts back the rest."""
        from silotune.deploy.backups import rebuild

        if not (file := _site_file(site)).exists():
            rebuild(full_path(backup), file)
        return Hospital(file)

    def check(self) -> Iterator["Finding"]:
        """Try the keys, ledger, data, device, models and connection."""
        from silotune.deploy.checkup import checkup

        findings = checkup(self.site, self.file)
        while True:
            # The turn is not held while the caller has a finding, since it may never ask for the next.
            with model_lock():
                finding = next(findings, None)
            if finding is None:
                return
            yield finding

    def start(self, log_format: LogFormat = "text") -> None:
        """Serve the federation until a signal, with the installed code alone."""
        self._outbound.verify()
        node.start(self.site, self.file, log_format)

    def is_running(self) -> bool:
        return node.is_running(self.site, self.folder)

    @model_lock()
    def jobs(self, digest: str | None = None) -> list["JobRequest"]:
        """Every job that was asked, or one. That one, or the newest few that wait, are tried on the site's own data."""
        from silotune.deploy.review import job_request

        found = [self._approvals.find(digest)] if digest else self._approvals.all()
        tried = [each.digest for each in found if digest or each.state == "waiting"][-_MOST_TRIED:]
        return [
            job_request(each, self.site, self._outbound, self.folder if each.digest in tried else None)
            for each in found
        ]

    def approve(self, digest: str, *, confirm: bool | Callable[["JobRequest"], bool] = False) -> None:
        """Permit one run, with its resumptions. A job that would waste the budget, or take most of what is left, raises
        `InputError` unless `confirm` is true, or is a function that returns true for it."""
        if confirm is not True:
            (request,) = self.jobs(digest)
            if request.concerns and not (confirm and confirm(request)):
                raise InputError(
                    f"The job is not approved. {' '.join(request.concerns)} `silotune site jobs {digest}` says more. "
                    "To approve it all the same, add --confirm."
                )
        self._approvals.approve(self._approvals.find(digest))

    def reject(self, digest: str) -> None:
        """A run of this job that is under way gets no further reply."""
        self._approvals.reject(self._approvals.find(digest))

    def pause(self, paused: bool = True) -> None:
        """From now on nothing leaves but the notice of the pause, not even the result of work in hand."""
        self._approvals.pause(paused)

    def ledger(self) -> "Statement":
        from silotune.deploy.review import statement

        self._outbound.check()
        return statement(self.site, self._outbound)

    def log(self) -> tuple[list[Sent], str]:
        """Everything that left, and the hash of the last line. Raises `InputError` if the log fails verification."""
        return self._outbound.verify()

    def adapter(self, run: str | None = None) -> Path:
        """The received adapter of the run whose id starts like this, or the latest."""
        folder = full_path(self.site.adapters, self.folder)
        held = sorted(folder.glob("[0-9a-f]*"), key=lambda path: path.stat().st_mtime)
        found = [path for path in held if path.name.startswith(run)] if run else held[-1:]
        if len(found) != 1:
            raise InputError(f"{folder} holds no such adapter. `silotune site ledger` lists the runs.")
        return found[0]

    @model_lock()
    def evaluate(
        self, run: str | None = None, *, overrides: Sequence[str] = (), watcher: Watcher | None = None
    ) -> tuple[OwnComparison, Path]:
        """Compare the base model, one trained only here, the federated one, and that tuned further here. `overrides`
        set `rounds`, `[training]` and `[evaluation]`. Returns the figures, and the folder with the two local models."""
        from silotune.server_app.folder import held
        from silotune.studies.audits.subject import at_site
        from silotune.studies.own_evidence import compare_here, own_recipe

        adapter = self.adapter(run)
        subject = at_site(adapter, self.file, same_data=False)
        recipe, out = own_recipe(subject.recipe, overrides), self._outbound.ledger.path.with_name("evaluations")
        out.mkdir(mode=0o700, exist_ok=True)
        with held(out / adapter.name), watching(watcher):
            return compare_here(subject, recipe, out / adapter.name), out / adapter.name

    def backup(self, out: str | Path) -> None:
        """The ledger, log, keys and site file, into a new folder."""
        from silotune.deploy.backups import back_up

        back_up(self.site, self.file, full_path(out))

    def restore(
        self, backup: str | Path | None = None, *, record: str | Path | None = None, new_log: bool = False
    ) -> list[str]:
        """Put back what is lost, and add the charges that the log or the server's `record` shows to be missing."""
        from silotune.deploy.backups import restore

        witness = load_json(full_path(record), SiteRecord) if record else None
        with node.alone(self.site, self.folder):
            done = restore(self.site, self.file, full_path(backup) if backup else None, witness, new_log)
        site_folder.complete(self.site, self.folder)
        return done

    def rekey(self, *, roster: bool = False) -> Card:
        """Replace the node key, and with `roster` the secure sum's. The ledger stays."""
        held = full_path(self.site.keys, self.folder)
        with node.alone(self.site, self.folder):
            if roster or not (held / keys.ROSTER).exists():
                keys.make_roster_key(held)
            keys.make_node_key(held)
        return site_folder.write_card(self.site, self.folder)

    def write_compose(self, *, gpu: bool) -> Path:
        return site_folder.write_compose(self.site, self.folder, gpu=gpu)

    @cached_property
    def _outbound(self) -> "OutboundLog":
        from silotune.privacy.outbound_log import OutboundLog

        return OutboundLog.of(self.site, self.folder)

    @cached_property
    def _approvals(self) -> "Approvals":
        from silotune.privacy.approvals import Approvals

        return Approvals(self._outbound.ledger)
