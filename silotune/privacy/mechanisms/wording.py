"""The words that several mechanisms' guarantees have in common."""

from silotune.privacy.mechanisms.base import Explanation
from silotune.privacy.statement import odds, shown
from silotune.schema.messages import Account
from silotune.schema.run import Guarantee
from silotune.schema.settings import Privacy

BOUND = (
    "the chance of any result differs by at most a factor of e^epsilon, plus delta. Smaller is stronger. This is a "
    "proved bound, not an estimate."
)
EACH_UNIT = (
    "Whether any one unit is in a site's training data, and all that its rows say. A unit is the set of rows that "
    "share a value in the column named below, such as one patient's notes."
)
EVERYONE = "The server and whoever runs it, the other sites, and anyone who gets the adapter, whatever else they know."


def proved(privacy: Privacy, unit: str, account: Account | None, covered: str) -> Guarantee:
    assert account is not None
    return Guarantee(
        mechanism=privacy.mechanism,
        unit=unit,
        budget=account.epsilon,
        statement=f"epsilon {shown(account.epsilon)}, delta {shown(account.delta)}, {covered}",
        **{key: getattr(account, key) for key in ("epsilon", "delta", "order", "budget_used", "events")},
    )


def unprotected(warning: str, trusted: str = "") -> Explanation:
    return Explanation(
        protected="Nothing. Treat the adapter, and all that the sites sent, as being as sensitive as the records.",
        from_whom="",
        method="",
        trust=None,
        trusted_at_site=f"EVERYONE who sees an update or the model. {trusted}".strip(),
        warning=warning,
        several_sites="",
    )


def plain_odds(guarantee: Guarantee, question: str, who: str = "someone") -> str:
    assert guarantee.epsilon is not None
    assert guarantee.delta is not None
    return odds(guarantee.epsilon, guarantee.delta, question, f"From this run alone, {who}")
