"""Carrying a message's tensors beside its JSON, in one record.

The SuperLink takes a call to store each object of a message, and another to hand it on, and those calls are most of a
short round. Folded, a message is three objects and not six. Either end may be a release that knows nothing of this, so
each marks what it sends, and folds only for an end whose last message had the mark.
"""

from flwr.app import ConfigRecord, RecordDict

from silotune.protocol import wire

LARGEST = 4 * 2**20
"""In bytes. Flower cuts an array into chunks that pass the gateway, and a record it does not."""

_MARK, _FOLDED = "unfolds", "tensors"


def fold(content: RecordDict, *, understood: bool) -> RecordDict:
    """A marked copy of what `wire.pack` made, which is folded if that is `understood` and the tensors are small."""
    body = ConfigRecord({**content.config_records[wire.BODY], _MARK: True})
    data = wire.bundled_bytes(content)
    if understood and data is not None and len(data) <= LARGEST:
        body[_FOLDED] = data
        return RecordDict({wire.BODY: body})
    return RecordDict({**content, wire.BODY: body})


def unfold(content: RecordDict) -> bool:
    """Undo `fold` in place, and say whether the content had the mark. Whatever is malformed is left for `wire`."""
    body = content.config_records.get(wire.BODY, ConfigRecord())
    if isinstance(data := body.pop(_FOLDED, None), bytes):
        content[wire.TENSORS] = wire.as_bundle(data)
    return body.pop(_MARK, None) is True
