"""Whether an audit lets a model through. It passes only on evidence: too few records is never a pass."""

from collections.abc import Iterator

from silotune.schema.audit import Audit, Inference, Rate, Verdict

Finding = tuple[Verdict, str]


def judged(audit: Audit) -> Audit:
    findings = [*_epsilon(audit), *_membership(audit), *_leaks(audit)]
    worst: tuple[Verdict, ...] = ("failed", "inconclusive", "passed")
    verdict = next((each for each in worst if any(found == each for found, _ in findings)), "no thresholds")
    return audit.model_copy(
        update={"verdict": verdict, "reasons": [why for found, why in findings if found == verdict]}
    )


def _against(what: str, low: float, high: float, limit: float) -> Finding:
    interval = f"{what} is between {low:.3f} and {high:.3f}"
    if high <= limit:
        return "passed", f"{interval}, within the limit of {limit:g}."
    if low > limit:
        return "failed", f"{interval}, above the limit of {limit:g}."
    return "inconclusive", f"{interval}: there are too few records to tell it from the limit of {limit:g}."


def _epsilon(audit: Audit) -> Iterator[Finding]:
    for bound in audit.epsilon:
        if bound.lower > bound.claimed:
            found = f"Epsilon at {bound.sites[0]} is at least {bound.lower:.2f}, above the claim of {bound.claimed:g}."
            yield "failed", f"{found} The mechanism is broken."


def _membership(audit: Audit) -> Iterator[Finding]:
    if (limit := audit.settings.max_auc) is None:
        return
    groups = {f"at {site}": (found.attacks, found.blind) for site, found in audit.membership_by_site.items()}
    if len(audit.sites) > 1:
        groups["over all sites"] = audit.membership, audit.blind
    for site in audit.sites:
        if site not in audit.membership_by_site:
            yield "inconclusive", f"`max_auc` is set, and {site} was not attacked, or has too few units."
    for where, (attacks, blind) in groups.items():
        if blind and _either_way(blind)[0] > limit:
            yield "inconclusive", f"Members and non-members {where} differ in kind, so the attacks say nothing."
        elif attacks:
            name = max(attacks, key=lambda name: _either_way(attacks[name]))
            low, high = _either_way(attacks[name])[0], max(_either_way(each)[1] for each in attacks.values())
            yield _against(f"The AUC of the strongest attack {where}, {name},", low, high, limit)


def _either_way(found: Inference) -> tuple[float, float]:
    """An attack that is reliably wrong is as good as one that is reliably right."""
    return (found.auc_low, found.auc_high) if found.auc >= 0.5 else (1 - found.auc_high, 1 - found.auc_low)


def _leaks(audit: Audit) -> Iterator[Finding]:
    if (limit := audit.settings.max_leak) is None:
        return
    final = audit.memorization.final if audit.memorization else None
    for site in audit.sites:
        rates: dict[str, list[Rate]] = {}
        for leak in final.canaries + final.records if final else ():
            if leak.group != "held out" and site in leak.by_site:
                kind = "repeated" if leak.group == "repeated" else "single"
                what = f"{kind} canaries that give up a secret" if leak.any_secret else "records that are recited"
                rates.setdefault(what, []).append(leak.by_site[site])
        if not rates:
            yield "inconclusive", f"`max_leak` is set, and nothing at {site} was probed."
        for what, by_prefix in rates.items():
            worst = max(by_prefix, key=lambda rate: rate.value)
            yield _against(f"At {site}, the share of {what}", worst.low, worst.high, limit)
