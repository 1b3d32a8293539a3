"""A hospital's side of a real federation. Whatever needs PyTorch is imported late, so that a health check is quick."""

import os
import pwd
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from silotune.api.model_lock import model_lock
from silotune.deploy import node, site_folder
from silotune.deploy.activity import received_adapters, result_folder
from silotune.deploy.outline import outline
from silotune.deploy.supervisor import LogFormat, Program
from silotune.errors import InputError
from silotune.io.files import full_path, load_json, load_toml
from silotune.privacy import consent, keys
from silotune.privacy.approvals import Approvals
from silotune.privacy.outbound_log import OutboundLog
from silotune.progress import Watcher, watching
from silotune.schema.base import one_line
from silotune.schema.deployment import Card
from silotune.schema.evidence import Sent, Signature, SiteRecord
from silotune.schema.review import PENDING, REFUSED, JobRequest, Statement
from silotune.schema.site import Site
from silotune.schema.spec import SHORT
from silotune.schema.study import OwnComparison

if TYPE_CHECKING:
    from silotune.api.auditing import AuditResult
    from silotune.deploy.checkup import Finding
    from silotune.deploy.review import Reviewer

LONGEST_REASON, _LONGEST_NAME = 1000, 200
_MOST_TRIED, _MOST_PLANNED = 3, 10


def _site_file(site: str | Path) -> Path:
    path = full_path(site)
    return path / site_folder.SITE if path.is_dir() or not (path.suffix or path.exists()) else path


class Hospital:
    """A real site, given by its site file or by the folder that holds one as site.toml."""

    def __init__(self, site: str | Path = ".") -> None:
        self.file = _site_file(site)
        if not self.file.exists():
            raise InputError(
                f"There is no {self.file}. Name the site file with --site. A new site is made with `site init`, and a "
                "lost one with `site restore BACKUP`."
            )
        self.folder, self.site = self.file.parent, load_toml(self.file, Site)
        self._outbound = OutboundLog.of(self.site, self.folder)
        self._approvals = Approvals(self._outbound.ledger)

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
        """Open a site, taking its site file from the backup if it is lost. `restore` puts back the rest."""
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
        """Serve the federation until a signal, with the installed code alone, and the console if the site has one."""
        self._outbound.verify()
        command = [sys.executable, "-P", "-m", "silotune", "site", "console", "--site", str(self.file)]
        node.start(
            self.site, self.file, log_format, [Program("console", command, self.folder)] * bool(self.site.console)
        )

    def health(self) -> node.Health:
        """Whether the site is stopped, connecting, online or offline, and why. It makes no connection."""
        return node.health(self.site, self.folder)

    def is_running(self) -> bool:
        """Whether it is online."""
        return node.is_running(self.site, self.folder)

    @model_lock()
    def jobs(self, digest: str | None = None, *, brief: bool = False) -> list[JobRequest]:
        """List the jobs that were asked of the site, or only the one with this digest.

        That one, or else the newest few that are waiting, are tried on the site's own data.

        With `brief`, only the newest that are still to run have their whole plan, which is quick for any number.
        """
        if digest:
            return [self._tried(self.request(digest))]
        found = self._approvals.all()
        whole = [each for each in found if each.state in PENDING][-_MOST_PLANNED:] if brief else found
        requests = {each.digest: outline(each) for each in found}
        if whole:
            reviewer = self._reviewer()
            requests |= {each.digest: reviewer.request(each, as_run=each.state not in PENDING) for each in whole}
        waiting = [requests[each.digest] for each in whole if each.state == "waiting"]
        requests |= {each.digest: self._tried(each) for each in waiting[-_MOST_TRIED:]}
        return list(requests.values())

    def request(self, digest: str) -> JobRequest:
        """One job, with the plan of a run that began now. It is not tried, so no data is opened."""
        return self._reviewer().request(self._approvals.find(digest))

    def approve(
        self,
        digest: str | JobRequest,
        *,
        confirm: bool | Callable[[JobRequest], bool] = False,
        reason: str = "",
        by: str | None = None,
    ) -> None:
        """Permit one run, with its resumptions, and log who did so and why. `by` defaults to the system's account.

        A job that would waste the budget, or take most of what is left, raises `InputError` unless `confirm` is true,
        or is a function that returns true for it. Given a request that was shown to someone, it approves that one as it
        stood, and raises `InputError` if it has since been decided on or run.
        """
        signature = self._signature(by, reason)
        if isinstance(digest, JobRequest):
            request = digest
        else:
            request = self.request(digest) if confirm is True else self.jobs(digest)[0]
        if request.concerns and not (confirm is True or (confirm and confirm(request))):
            said = " ".join([*request.concerns, *(request.trial.details if request.trial else ())])
            raise InputError(
                f"The job is not approved. {said} `silotune site jobs {request.digest[:SHORT]}` says more. "
                "To approve it all the same, add --confirm."
            )
        consent.approve(self._outbound, request, signature)

    def reject(self, digest: str | JobRequest, *, reason: str = "", by: str | None = None) -> None:
        """Refuse a job, and log who did so and why. A run of it that is under way gets no further reply."""
        shown = digest if isinstance(digest, JobRequest) else outline(self._approvals.find(digest))
        consent.restrict(self._outbound, "rejected", self._signature(by, reason), shown)

    def pause(self, paused: bool = True, *, reason: str = "", by: str | None = None) -> None:
        """Pause the site. It then sends only a notice of the pause, even for work that is under way."""
        if paused:
            consent.restrict(self._outbound, "paused", self._signature(by, reason))
        else:
            consent.unpause(self._outbound, self._signature(by, reason))

    def ledger(self) -> Statement:
        """What each job has spent, and what is left of each lifetime budget."""
        from silotune.deploy.spending import statement

        self._outbound.check()
        return statement(self.site, self._outbound)

    def log(self) -> tuple[list[Sent], str]:
        """Every reply and decision, and the last line's hash. Raises `InputError` if the log fails verification."""
        return self._outbound.verify()

    def adapter(self, run: str | None = None) -> Path:
        """The received adapter of the run whose id starts like this, or the latest."""
        folder, held = full_path(self.site.adapters, self.folder), received_adapters(self.site, self.folder)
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
        recipe, out = own_recipe(subject.recipe, overrides), self._results("evaluations", adapter)
        with held(out), watching(watcher):
            return compare_here(subject, recipe, out), out

    def audit(
        self, run: str | None = None, *, overrides: Sequence[str] = (), watcher: Watcher | None = None
    ) -> "AuditResult":
        """Attack a received adapter with the site's own records, and keep the result where the console shows it."""
        from silotune.api.auditing import audit

        adapter = self.adapter(run)
        out = self._results("audits", adapter)
        return audit(adapter, site=self.file, overrides=overrides, out=out, watcher=watcher)

    def backup(self, out: str | Path) -> None:
        """Copy the ledger, log, keys and site file into a new folder."""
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

    def write_compose(self, *, gpu: bool | None = None) -> Path:
        """Rewrite the site's compose.yaml. If `gpu` is not given, the file keeps its present choice of a GPU."""
        return site_folder.write_compose(self.site, self.folder, gpu=gpu)

    def _results(self, kind: Literal["evaluations", "audits"], adapter: Path) -> Path:
        folder = result_folder(self._outbound.ledger, kind, adapter.name)
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        return folder

    def _reviewer(self) -> "Reviewer":
        from silotune.deploy.review import Reviewer

        return Reviewer(self.site, self._outbound)

    def _tried(self, request: JobRequest) -> JobRequest:
        from silotune.deploy.rehearsal import rehearse

        if REFUSED in request.plan:
            return request
        return request.with_trial(rehearse(request.spec, self.site, self.folder))

    def _signature(self, by: str | None, reason: str) -> Signature:
        if len(reason) > LONGEST_REASON or len(by or "") > _LONGEST_NAME:
            raise InputError(f"A reason has at most {LONGEST_REASON:,} characters, and a name {_LONGEST_NAME}. Cut it.")
        who, via = self._account()
        return Signature(who=one_line(by or "") or who, via=via, why=one_line(reason))

    def _account(self) -> tuple[str, str]:
        """Who is deciding, and how that is known."""
        try:
            name = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            name = f"uid {os.getuid()}"
        if sudoer := one_line(os.environ.get("SUDO_USER", "")) if os.getuid() == 0 else "":
            return sudoer, f"the system account {sudoer}, through sudo"
        return name, f"the system account {name}"
