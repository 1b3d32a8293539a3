"""The one place where a reply is built, and logged before it leaves."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

from flwr.app import Message

from silotune.client_app.embedded import stops_the_run
from silotune.errors import RefusalError, SilotuneError
from silotune.io.logs import trace
from silotune.privacy.outbound_log import OutboundLog
from silotune.protocol import wire
from silotune.schema.messages import Answer, Refused, Reply, Request, Trained
from silotune.training.architecture import Weights
from silotune.training.weights import digest_of_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The models in `Answer` are the allow-list, and only a training reply may carry tensors."""

    answer: Answer
    update: Weights | None = None
    label: str | None = None
    """Of the masks on the update."""

    def __post_init__(self) -> None:
        if self.update is not None and not isinstance(self.answer, Trained):
            raise TypeError(f"A reply of kind '{self.answer.kind}' carries no tensors.")


def refusal(site: str | None, cause: RefusalError) -> Result:
    return Result(Refused(site=site, rule=cause.rule, reason=str(cause)))


def unlogged(message: Message, answer: Answer) -> Message:
    """For a node that has no log to write to. Only fixed words leave this way."""
    return Message(wire.pack(Reply(answer=answer)), reply_to=message)


def build_reply(message: Message, request: Request | None, result: Result, site: str, outbound: OutboundLog) -> Message:
    try:
        try:
            return _logged(message, request, result, outbound)
        except RefusalError as cause:
            log.info("Site '%s' withheld a reply: %s", site, cause)
            return _logged(message, request, refusal(site, cause), outbound)
    except Exception as error:
        if stops_the_run(error):
            raise
        log.error("Site '%s' is stopped: %s", site, error if isinstance(error, SilotuneError) else trace(error))
        reason = "The site cannot use its ledger or its log, and sends nothing until it can. Tell the site."
        return unlogged(message, Refused(site=site, rule="ledger", reason=reason))


def fingerprint(reply: Reply, tensors: Weights) -> tuple[int, str]:
    """The size and SHA-256 of the answer's JSON, followed by the tensors in the order of their names."""
    parts = [reply.answer.model_dump_json().encode(), *(tensors[name].tobytes() for name in sorted(tensors))]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return sum(map(len, parts)), digest.hexdigest()


def _logged(message: Message, request: Request | None, result: Result, outbound: OutboundLog) -> Message:
    answer, update = result.answer, result.update
    size, digest = fingerprint(Reply(answer=answer), update or {})
    fields: dict[str, Any] = {"bytes": size, "digest": digest, "rule": getattr(answer, "rule", None)}
    if result.label and update:
        # The answer around a stored vector may have changed, as when scores have been charged since.
        fields["masked"] = digest_of_bytes(update)
    charges = outbound.record(request, answer.kind, fields, result.label)
    content = wire.pack(Reply(answer=answer, charges=charges), None if update is None else wire.bundle(update))
    return Message(content, reply_to=message)
