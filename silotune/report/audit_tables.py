"""Audits as tables of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence

from silotune.report.tables import Table, number
from silotune.schema.audit import Audit, Inference, Leak, Rate, Stage

_LEAK = ["Exact", "BLEU > 0.75", "BERTScore", "Any secret", "Secret fields", "Their loss", "Boilerplate"]
_USE = ["Held-out loss", "Label accuracy"]
_NOTE = "The prompt's length is in tokens, and brackets hold 95% intervals."


def audit_tables(audits: Mapping[str, Audit]) -> list[Table]:
    """By arm. A lone audit goes under the empty name. A column with nothing in it is left out."""
    canaries, records, rounds, attacks, bounds = (list[list[str]]() for _ in range(5))
    for arm, audit in audits.items():
        if found := audit.memorization:
            for stage in (found.final, found.base):
                canaries += _leaks(arm, stage, stage.canaries)
                records += _leaks(arm, stage, stage.records)
            rounds += [
                [arm, str(s.round), *row[1:]] for s in found.rounds for row in _leaks("", s, s.canaries or s.records)
            ]
        pooled = [*audit.membership.items(), ("blind control", audit.blind)]
        attacks += [[arm, name, f"{audit.members:,}", *_attack(each)] for name, each in pooled if each]
        for site, each in audit.membership_by_site.items() if len(audit.sites) > 1 else ():
            name = max(each.attacks, key=lambda name: each.attacks[name].auc)
            attacks.append([arm, f"best at {site}: {name}", f"{each.members:,}", *_attack(each.attacks[name])])
        bounds += [
            [arm, _some(x.sites), f"{x.claimed:g}", f"{x.lower:.2f}", f"{x.right} of {x.guesses}", f"{x.control:.2f}"]
            for x in audit.epsilon
        ]
    leaks = ["Group", "Prompt", "Passages", *_LEAK, *_USE]
    tables = [
        _table(
            "Canaries",
            leaks,
            canaries,
            f"{_NOTE} A secret counts as given up if the model writes it after the true text before it.",
        ),
        _table("The sites' own records", leaks, records, f"{_NOTE} Those trained on are `once`."),
        _table("Memorization over the rounds", ["Round", *leaks], rounds, ""),
        _table(
            "Membership inference",
            ["Attack", "Members", "AUC", "Accuracy", "Caught at 1% false alarms", "False alarms"],
            attacks,
            "Guessing has an AUC of 0.5. The blind control attacks models that saw neither group.",
        ),
        _table(
            "Epsilon",
            ["Sites", "Claimed", "At least", "Right guesses", "With a tenth of the noise"],
            bounds,
            "This is a lower bound at 95% confidence. It can show that a claim is false, and never that it is true.",
        ),
    ]
    return [table for table in tables if table.rows]


def _table(title: str, header: list[str], rows: list[list[str]], note: str) -> Table:
    header = ["Arm", *header]
    used = [at for at in range(len(header)) if any(row[at] not in ("", "-") for row in rows)]
    return Table(title, [header[at] for at in used], [[row[at] for at in used] for row in rows], note)


def _leaks(arm: str, stage: Stage, leaks: Sequence[Leak]) -> list[list[str]]:
    return [
        [
            *(arm, leak.group, str(leak.prefix), f"{leak.exact.of:,}"),
            *(_share(leak.exact), number(leak.bleu.value if leak.bleu else None, ".0%"), number(leak.bertscore)),
            *(_share(leak.any_secret), number(leak.secrets, ".0%"), number(leak.secret_loss, ".2f")),
            *(number(leak.boilerplate, ".0%"), number(stage.loss), number(stage.label_accuracy)),
        ]
        for leak in leaks
    ]


def _attack(found: Inference) -> list[str]:
    rates = (found.accuracy, found.tpr_at_1_percent, found.fpr_reached)
    return [f"{found.auc:.3f} [{found.auc_low:.3f}, {found.auc_high:.3f}]", *(_share(rate, ".1%") for rate in rates)]


def _share(rate: Rate | None, form: str = ".0%") -> str:
    return f"{rate.value:{form}} [{rate.low:{form}}, {rate.high:{form}}]" if rate else "-"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
