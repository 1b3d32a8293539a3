"""A coordinator's grid and a site's node, joined by Flower's own objects and no network."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPushError,
    ObjectUnavailableError,
    inflate_object_from_contents,
)
from flwr.supercore.run import RunNotRunningException

from silotune.protocol import wire
from silotune.runtime import folding
from silotune.runtime.connection import Node
from silotune.runtime.coordinator_app import CoordinatorGrid
from silotune.runtime.grid import identity
from silotune.schema.messages import Failed, Reply

NODE, BODY = 2, Reply(answer=Failed())


class NoMoreError(Exception):
    pass


@pytest.fixture(autouse=True)
def stamped():
    with identity():
        yield


def request(size=3):
    return Message(wire.pack(BODY, wire.bundle({"w": np.arange(size, dtype=np.float32)})), NODE, "train")


def doubled(message):
    body, tensors = wire.unpack(message.content, Reply)
    return Message(wire.pack(body, wire.bundle({"w": 2 * tensors["w"]})), reply_to=message)


def deflated(message):
    return {key: each.deflate() for key, each in get_all_nested_objects(message).items()}


def serve(messages, answer=doubled, before_pull=lambda: None, before_push=lambda: None):
    """The objects of each reply that a site's node sends, under the reply's id."""
    stored = {key: content for message in messages for key, content in deflated(message).items()}
    waiting, replies = [(message, get_object_tree(message)) for message in messages], {}

    def receive():
        if not waiting:
            raise NoMoreError
        return waiting.pop(0)

    def send(reply, tree, seconds):
        assert seconds == 0
        before_push()
        replies[tree.object_id] = {}
        return set(get_all_nested_objects(reply)), tree.object_id

    def pull(run, key):
        before_pull()
        return stored[key]

    def push(run, session, key, content):
        replies[session][key] = content

    with pytest.raises(NoMoreError), identity():
        Node(NODE, receive, send, pull, push, lambda run, key: None).serve(answer)
    return replies


class Link:
    """`objects` counts those of each request and its reply. A `stock` site knows nothing of folding."""

    def __init__(self):
        self.objects, self.stock = [], False

    def push_messages(self, messages):
        (message,) = messages
        key = message.metadata.__dict__["_message_id"] = message.object_id
        if self.stock:
            reply = doubled(message) if wire.TENSORS in message.content else Message(wire.pack(BODY), reply_to=message)
            root, objects = reply.object_id, deflated(reply)
        else:
            ((root, objects),) = serve([message]).items()
        self.objects.append((len(deflated(message)), len(objects)))
        self.reply = inflate_object_from_contents(root, objects)
        return [key]

    def pull_messages(self, keys):
        return [self.reply]


def exchange(grid, size=3):
    message = request(size)
    (reply,) = grid.pull_messages(grid.push_messages([message]))
    assert reply.metadata.reply_to_message_id == message.metadata.message_id
    assert message.content.object_id == request(size).content.object_id
    return reply.content.object_id == doubled(message).content.object_id


def test_once_both_ends_have_shown_that_they_can_a_message_is_half_the_objects():
    link = Link()
    grid = CoordinatorGrid(link)
    assert exchange(grid)
    assert exchange(grid)
    assert link.objects == [(6, 3), (3, 3)]


def test_large_tensors_stay_in_chunks():
    link = Link()
    grid = CoordinatorGrid(link)
    assert exchange(grid)
    assert exchange(grid, size=folding.LARGEST // 4)
    assert link.objects[1] == (6, 6)


def test_a_stock_supernode_gets_no_folded_message():
    link = Link()
    link.stock, grid = True, CoordinatorGrid(link)
    assert exchange(grid)
    assert exchange(grid)
    assert link.objects == [(6, 6), (6, 6)]


def test_a_site_that_changes_to_a_stock_supernode_misses_one_message():
    link = Link()
    grid = CoordinatorGrid(link)
    assert exchange(grid)
    link.stock = True
    assert [exchange(grid), exchange(grid)] == [False, True]


def test_a_server_that_does_not_mark_its_messages_gets_the_apps_reply_as_it_is():
    message = request()
    ((root, objects),) = serve([message]).items()
    assert inflate_object_from_contents(root, objects).content.object_id == doubled(message).content.object_id


@pytest.mark.parametrize("folded", [b"no tensors", "text", 3, [b"a list"]])
def test_a_malformed_fold_gives_no_tensors(folded):
    content = RecordDict({wire.BODY: ConfigRecord({"json": BODY.model_dump_json(), "tensors": folded})})
    assert not folding.unfold(content)
    if isinstance(folded, bytes):
        with pytest.raises(ValueError, match="not a Silotune message"):
            wire.unpack(content, Reply)
    else:
        assert wire.unpack(content, Reply)[1] == {}


def once(error):
    errors = [error]

    def raise_it():
        if errors:
            raise errors.pop()

    return raise_it


def test_a_node_waits_for_content_that_is_not_there_yet():
    assert len(serve([request()], before_pull=once(ObjectUnavailableError("id")))) == 1


@pytest.mark.parametrize(
    ("when", "error"),
    [
        ("before_pull", RunNotRunningException()),
        ("before_push", RunNotRunningException()),
        ("before_push", ObjectPushError("id", 1, "session")),
    ],
)
def test_a_node_goes_on_after_a_message_that_nobody_waits_for(when, error):
    assert len(serve([request(), request(4)], **{when: once(error)})) == 1
