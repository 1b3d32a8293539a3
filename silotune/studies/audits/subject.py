"""What is audited: some weights, and the records of a simulation's sites or of one real site."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from silotune.client_app.dataset import LocalDataset, UnreadableError
from silotune.data.canaries import PLANTED
from silotune.data.readers.table import locate
from silotune.data.record import Example
from silotune.errors import InputError, RefusalError
from silotune.io.files import load_json, load_toml
from silotune.privacy.ledger import Ledger
from silotune.privacy.schedule import Schedule
from silotune.schema.job import Job
from silotune.schema.messages import Event
from silotune.schema.run import Manifest, Summary
from silotune.schema.settings import Compute
from silotune.schema.site import Dataset, Site
from silotune.schema.spec import JobSpec
from silotune.server_app.folder import RunFolder
from silotune.server_app.simulation import simulate
from silotune.tasks import task_of
from silotune.training.adapter import CHANGES, TENSORS, check_peft_config, load_info, load_weights
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.cache import new_cache, shared_cache
from silotune.training.learner import Learner


@dataclass(frozen=True)
class Claim:
    """What a site's ledger says of the run."""

    epsilon: float
    delta: float
    events: tuple[Event, ...]
    isolated: bool = False
    staged: bool = False


@dataclass(frozen=True)
class Holder:
    name: str
    dataset: Dataset
    folder: Path
    claim: Claim | None
    schedule: Schedule | None = None


@dataclass(frozen=True)
class Subject:
    recipe: JobSpec
    architecture: Architecture
    compute: Compute
    adapter: Path
    round: int
    holders: list[Holder]
    earlier: Mapping[int, Path] = field(default_factory=dict)
    """The weights after each round, where they were kept."""
    scorer_paths: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def weights(self) -> Weights:
        weights = load_weights(self.adapter, self.architecture)
        check_peft_config(self.adapter, self.architecture)
        return weights

    @property
    def weights_sha256(self) -> str:
        """Of the file of tensors, once it is known to be sound."""
        assert self.weights
        with (self.adapter / (CHANGES if self.architecture.full else TENSORS)).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def learner(self) -> Learner:
        cache = shared_cache(self.architecture, self.compute) or new_cache(self.compute)
        return Learner(load_backbone(self.architecture, self.compute), self.recipe, cache)

    def examples(self, holder: Holder) -> tuple[list[Example], list[Example]]:
        """The site's own training records, with no canaries, and its held-out ones."""
        local = LocalDataset(holder.dataset, holder.folder, self.recipe, self.architecture)
        try:
            trained = [example for example in local.examples("train") if example.record.row != PLANTED]
            return trained, local.examples("test") if holder.dataset.test else []
        except (RefusalError, UnreadableError) as refusal:
            # Whoever audits holds the data, and may be told the column.
            raise InputError(str(refusal.__context__ or refusal)) from None

    def labels(self, holder: Holder) -> list[str]:
        return task_of(self.recipe).supervised(holder.dataset)

    def on_files(self, members: str, others: str) -> "Subject":
        """With these in place of all the sites' files. They are read with the first site's columns."""
        first = self.holders[0]
        whole: dict[str, object] = {"rows": None, "canaries": None, "filter": {}, "exclude": {}}
        files = whole | {"train": members, "test": others}
        return replace(self, holders=[replace(first, dataset=first.dataset.model_copy(update=files))])


def of_simulation(folder: RunFolder, job: Job) -> Subject:
    manifest, summary = load_json(folder.manifest, Manifest), load_json(folder.summary, Summary)
    if not manifest.simulated:
        raise InputError("This run's records are at its sites. Audit the adapter at one of them, with --site.")
    folder.check_data(simulate(job).digests, "Restore it, since an audit needs the records that were trained on.")
    holders = []
    for name in manifest.sites:
        file, given = folder.site_file(name), summary.sites[name].privacy
        events, staged = tuple(given.events), job.stages is not None
        claim = Claim(given.epsilon, given.delta, events, staged=staged) if given.epsilon and given.delta else None
        site = load_toml(file, Site)
        schedule = Ledger(file.with_name(site.ledger)).schedule_of(manifest.run) if job.stages else None
        for part, dataset in site.datasets.items():
            holders.append(Holder(name if part == job.dataset else part, dataset, file.parent, claim, schedule))
    architecture = Architecture.of(job)
    kept = {number: path for number in range(1, summary.rounds + 1) if (path := folder.round_weights(number)).exists()}
    chosen = summary.best_round or summary.rounds
    spec = job.spec(manifest.sites)
    return Subject(spec, architecture, job.compute, folder.adapter, chosen, holders, kept, job.scorer_paths)


def at_site(adapter: Path, file: Path, *, same_data: bool = True) -> Subject:
    """The adapter came from the operator. Of all that it says of itself, only the run's id is believed: the job is the
    one that this site's policy admitted, as its ledger has it."""
    run, site, folder = load_info(adapter).run, load_toml(file, Site), file.parent
    ledger = Ledger(Path(locate(site.ledger, folder)))
    if run is None or (held := ledger.participation(run)) is None:
        raise InputError(
            f"The ledger of '{site.name}' has no record of training this adapter, so it has no members here to look "
            "for. Check that the adapter and the site file belong together."
        )
    spec, claim = held.spec, None
    if spec.dataset not in site.datasets:
        raise InputError(f"The adapter was trained on the data set '{spec.dataset}', which {file} lacks. Restore it.")
    dataset = site.datasets[spec.dataset].model_copy(update={"canaries": held.canaries})
    architecture = Architecture.of(spec, site.model_source(spec.model, folder))
    if same_data and LocalDataset(dataset, folder, spec, architecture).digest() != held.digest:
        raise InputError(
            f"The data set '{spec.dataset}' has changed since the run began. Give the audit a site file that names the "
            "records as they were."
        )
    if limit := ledger.schedule_of(run):
        events = tuple(ledger.events(dataset.population, run))
        claim = Claim(limit.epsilon, limit.delta, events, site.policy.arithmetic == "isolated", spec.stages is not None)
    scorers = {name: locate(path, folder) for name, path in site.scorer_paths.items()}
    holders = [Holder(site.name, dataset, folder, claim, limit)]
    return Subject(spec, architecture, site.compute, adapter, spec.rounds, holders, scorer_paths=scorers)
