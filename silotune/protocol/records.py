"""The server's record of what each site has spent. It shows a site that its ledger has gone back in time."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from silotune.io.files import load_json, save_json
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.evidence import RecordedRun, SiteRecord
from silotune.schema.messages import Answer, Evaluated, Request, Trained


class Records:
    """One file for each site, shared by all the jobs of a federation. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def charges(self, site: str) -> int:
        return self._load(self._folder / f"{site}.json", site).charges if self._folder else 0

    def note(self, site: str, charges: int, request: Request, answer: Answer | None) -> None:
        if self._folder is None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        file = self._folder / f"{site}.json"
        with FileLock(self._folder / ".lock"):
            record = self._load(file, site)
            runs, spec, account = dict(record.runs), request.spec, getattr(answer, "account", None)
            run = runs.get(request.run) or RecordedRun(dataset=spec.dataset, events=[])
            news: dict[str, Any] = {}
            if account and account.events:
                news = {"events": account.events, "mechanism": spec.privacy.mechanism}
            elif isinstance(answer, Trained) and answer.steps and not mechanism_of(spec).accounted:
                steps = min(request.round, spec.site_rounds) * spec.training.local_steps
                news = {"unbounded": {spec.privacy.mechanism: steps}}
            elif isinstance(answer, Evaluated) and not account:
                news = {"exact_scores": True}
            if news:
                runs[request.run] = run.model_copy(update=news)
            if (newer := SiteRecord(site=site, charges=max(charges, record.charges), runs=runs)) != record:
                save_json(file, newer)

    @staticmethod
    def _load(file: Path, site: str) -> SiteRecord:
        return load_json(file, SiteRecord) if file.exists() else SiteRecord(site=site)
