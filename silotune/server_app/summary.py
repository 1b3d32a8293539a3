"""summary.json, from a run's progress and what its sites last reported."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from silotune import __version__
from silotune.eval.fairness import by_group, spreads
from silotune.privacy.mechanisms import mechanism_of
from silotune.protocol.enrolment import backbone_of, exposed
from silotune.schema.job import Job
from silotune.schema.metrics import Scores
from silotune.schema.run import Manifest, Progress, SiteSummary, Status, Summary
from silotune.strategies import SiteFedAvg


def summarise(
    job: Job, manifest: Manifest, strategy: SiteFedAvg, progress: Progress, scores: Mapping[str, Scores], status: Status
) -> Summary:
    history, mechanism = progress.history, mechanism_of(job)
    sites = {}
    for name, enrolled in strategy.members.items():
        rounds = {result.round: result.sites[name] for result in history if name in result.sites}
        steps = sum(each.steps for each in rounds.values())
        early = steps < strategy.spec.site_rounds * job.training.local_steps
        sites[name] = SiteSummary(
            size=enrolled.size,
            size_declared=not manifest.simulated or job.site(name).size is not None,
            labels=enrolled.labels if job.traits.independent else job.labels,
            steps=steps,
            retired_in_round=next((number for number, each in rounds.items() if each.retired and early), None),
            bytes_down=sum(each.bytes_down for each in rounds.values()),
            bytes_up=sum(each.bytes_up for each in rounds.values()),
            metrics=scores.get(name),
            initial_metrics=progress.initial.get(name),
            privacy=mechanism.guarantee(job.privacy, enrolled.unit, job.budget(name), strategy.accounts[name]),
        )
    words = next((mechanism.explain(site.privacy) for site in sites.values()), None)
    batched = [name for name, member in strategy.members.items() if member.batched]
    return Summary(
        status=status,
        model=job.model,
        task=job.task,
        simulated=manifest.simulated,
        rounds=len(history),
        best_round=progress.best_round,
        seconds=round(sum(result.seconds for result in history), 3),
        validation=history[(progress.best_round or len(history)) - 1].validation if history else None,
        sites=sites,
        fairness=spreads(scores),
        group_fairness=spreads(by_group(scores)),
        scorers=job.evaluation.also(*job.steering_metrics).scorers(),
        shared_records=manifest.shared_records,
        trust=words.trust if words else None,
        server_noise=strategy.server_noise(),
        caveats=caveats(job, manifest, sites, batched) + exposed(strategy.spec, strategy.members),
        backbone=backbone_of(strategy.members),
        versions=versions(),
        stages=strategy.stages.plans if strategy.stages and sites else {},
        labels=job.labels,
        calibration=strategy.calibration,
        cut=manifest.cut,
        earlier=manifest.earlier,
        batched=batched if mechanism.isolates_rows else [],
        date=today(),
        claims=job.claims,
    )


def today() -> str:
    return datetime.now(UTC).date().isoformat()


def versions() -> dict[str, str]:
    return {"silotune": __version__} | {name: version(name) for name in ("flwr", "torch", "transformers", "opacus")}


def caveats(job: Job, manifest: Manifest, sites: Mapping[str, SiteSummary], batched: Sequence[str]) -> list[str]:
    """They go into the model card too, so none holds a figure that was counted in the data."""
    mechanism, found = mechanism_of(job), []
    if not (mechanism.accounted and sites):
        return []
    if not manifest.simulated:
        found.append(
            "The guarantee needs each site to have run Silotune's own code, with its ledger intact. `silotune site "
            "start` ensures the code, but a plain Flower SuperNode runs whatever code the operator sends."
        )
    if batched and mechanism.isolates_rows:
        found.append(
            f"Some sites ({', '.join(batched)}) compute several patients' rows together. They trust the server not to "
            "send weights that magnify rounding errors."
        )
    if not all(site.size_declared for site in sites.values()):
        found.append("A simulated site with no declared size uses its true number of units, and treats it as public.")
    if any(site.metrics and not site.metrics.noise for site in sites.values()):
        found.append(
            "Scores on the sites' held-out files are exact. The guarantee does not cover anyone in those files."
        )
    if job.start_from:
        found.append("Training began from an earlier adapter. Whatever that one spent or leaked comes on top.")
    if len(manifest.sites) > 1:
        found.append(mechanism.explain(next(iter(sites.values())).privacy).several_sites)
    return found
