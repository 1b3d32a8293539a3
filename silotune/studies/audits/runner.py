"""The audits that apply to a subject, with a note on each that does not."""

from pathlib import Path
from typing import Any, get_args

from silotune.client_app.dataset import keeping_data
from silotune.io.atomic import write_atomically
from silotune.io.files import load_json, save_json
from silotune.privacy.mechanisms import mechanism_of
from silotune.progress import watcher
from silotune.report import audit_report
from silotune.schema.audit import Audit, Auditing, Part
from silotune.schema.run import Summary
from silotune.server_app.folder import RunFolder, held
from silotune.studies.audits.epsilon import audit_claim
from silotune.studies.audits.gate import judged
from silotune.studies.audits.membership import LEAST_UNITS, attack, draw_pool
from silotune.studies.audits.memorization import Prober
from silotune.studies.audits.subject import Claim, Subject


def run_audit(subject: Subject, settings: Auditing) -> Audit:
    found: dict[str, Any] = {"weights_sha256": subject.weights_sha256, "sites": [each.name for each in subject.holders]}
    notes: list[str] = []
    steps = {"memorization": _memorization, "membership": _membership, "epsilon": _epsilon}
    with keeping_data():
        for part in get_args(Part):
            if part in (settings.parts or steps):
                found |= steps[part](subject, settings, notes)
    return judged(Audit(settings=settings, model=subject.recipe.model, notes=notes, **found))


def save_in_run(audit: Audit, folder: RunFolder) -> None:
    with held(folder.path):
        save_json(folder.audit, audit)
        folder.write_report(load_json(folder.summary, Summary))


def save_apart(audit: Audit, folder: Path) -> None:
    save_json(folder / "audit.json", audit)
    write_atomically(folder / "report.html", audit_report(audit).encode())


def _memorization(subject: Subject, settings: Auditing, notes: list[str]) -> dict[str, Any]:
    if not subject.recipe.traits.generates:
        notes.append("A classifier writes no text, so there is no memorization audit.")
        return {}
    watcher().comparing("memorization")
    found = Prober(subject, settings).run()
    probed = {leak.prefix for leak in found.final.canaries + found.final.records}
    if not probed:
        notes.append(
            f"No record has {settings.continuation} tokens of answer, so none was probed. "
            "Lower `audit.continuation`, or train with [canaries]."
        )
    elif max(probed) < max(settings.prefixes):
        notes.append(f"A prompt of {max(probed)} tokens reaches back to every passage's start, so none was longer.")
    return {"memorization": found}


def _membership(subject: Subject, settings: Auditing, notes: list[str]) -> dict[str, Any]:
    pool = draw_pool(subject, settings)
    members = len(pool.units) // 2
    if pool.overlap:
        notes.append(
            f"{pool.overlap:,} held-out units are in a training file too, and so they are not counted as non-members."
        )
    if members < LEAST_UNITS:
        notes.append(
            f"There are {members} members with a non-member to match, too few for a conclusion about membership. It "
            f"takes {LEAST_UNITS}, and about 1,000 for a tight one. Hold more units out of training."
        )
        return {"members": members}
    watcher().comparing("membership")
    by_site = attack(subject, pool, settings)
    everyone = by_site.pop(None)
    blind = everyone.blind
    if blind and not blind.auc_low <= 0.5 <= blind.auc_high:
        notes.append(
            f"Models that saw neither group tell them apart too, with an AUC of {blind.auc:.3f}. If that is not "
            "chance, the groups are not from one pool, and the loss attack is off by about as much."
        )
    if not settings.shadows:
        notes.append("With no shadow models, the strongest membership attacks did not run.")
    return {"membership": everyone.attacks, "members": members, "blind": blind, "membership_by_site": by_site}


def _epsilon(subject: Subject, settings: Auditing, notes: list[str]) -> dict[str, Any]:
    privacy = subject.recipe.privacy
    if not mechanism_of(subject.recipe).clips_units:
        notes.append(f"The epsilon audit is of DP-SGD, and this run's mechanism is {privacy.mechanism}.")
        return {}
    claims: dict[Claim, list[str]] = {}
    for holder in subject.holders:
        if holder.claim:
            claims.setdefault(holder.claim, []).append(holder.name)
        else:
            notes.append(f"The ledger of {holder.name} has no charge for this run, so there is no epsilon to audit.")
    watcher().comparing("epsilon")
    return {"epsilon": [audit_claim(claim, sites, privacy.clip_norm) for claim, sites in claims.items()]}
