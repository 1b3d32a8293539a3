"""The one place where a reply is built."""

from flwr.app import Message

from silotune.schema.messages import Answer, Reply, Trained
from silotune.strategies import wire
from silotune.training.architecture import Weights


def build_reply(request: Message, answer: Answer, update: Weights | None = None) -> Message:
    """The models in `Answer` are the allow-list, and only a training reply may carry tensors."""
    if update is not None and not isinstance(answer, Trained):
        raise TypeError(f"A reply of kind '{answer.kind}' carries no tensors.")
    return Message(
        wire.pack(Reply(answer=answer), None if update is None else wire.to_record(update)), reply_to=request
    )
