"""Matching replies to the messages that asked for them, and making sense of each."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Message

from silotune.schema.messages import Answer, Failed, Refused, Reply
from silotune.strategies import wire
from silotune.training.architecture import Weights

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Outcome:
    answer: Answer | None = None
    tensors: Weights = field(default_factory=dict)
    tensor_bytes: int = 0
    fault: str = "it sent the wrong kind of reply"
    """What to say if `answer` is not what was asked for."""


def outcomes(sent: Mapping[Key, Message], replies: Iterable[Message]) -> dict[Key, Outcome]:
    # When a node dies, the error comes from the SuperLink's own node id, so only the message id identifies the site.
    received = {reply.metadata.reply_to_message_id: reply for reply in replies}
    return {key: _read(received.get(message.metadata.message_id)) for key, message in sent.items()}


def _read(message: Message | None) -> Outcome:
    if message is None:
        return Outcome(fault="it did not answer in time")
    if message.has_error():
        return Outcome(fault=f"its node failed, with Flower's error code {message.error.code}")
    try:
        reply, tensors = wire.unpack(message.content, Reply)
    except ValueError:
        return Outcome(fault="its reply is malformed, or from another version of Silotune")
    answer = reply.answer
    if isinstance(answer, Refused):
        text = "".join(filter(str.isprintable, f"{answer.rule}: {answer.reason}"))[:500].rstrip(".")
        return Outcome(answer, fault=f"it refused under the rule {text}")
    if isinstance(answer, Failed):
        return Outcome(answer, fault="it failed; the cause is in the site's own log")
    return Outcome(answer, tensors, wire.tensor_bytes(message.content))
