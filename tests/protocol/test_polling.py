"""Waiting for messages, on a clock that only sleeping moves."""

from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict

from silotune.protocol import exchange, polling
from silotune.runtime import connection
from silotune.runtime.grid import identity


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (exchange, connection):
        monkeypatch.setattr(module, "time", clock)
    with identity():
        yield clock


def calls_until(clock, arrival, call=0.0):
    """When a site asks for a message that arrives at this time."""
    calls = []

    def receive():
        calls.append(clock.now)
        clock.sleep(call)
        return calls[-1] >= arrival

    connection.Node(2, receive, None, None, None, None)._next()
    return calls


@pytest.mark.parametrize("arrival", [0.01, 0.5, 4.0, 25.0])
def test_a_site_takes_a_message_soon_after_it_arrives(clock, arrival):
    assert calls_until(clock, arrival)[-1] <= 1.1 * arrival + polling.SHORTEST


def test_an_idle_site_asks_no_more_often_than_a_stock_supernode(clock):
    calls = calls_until(clock, 3660.0)
    assert sum(at < 60 for at in calls) < 50
    assert sum(60 <= at < 3660 for at in calls) == pytest.approx(3600 / 3, abs=1)


def test_a_busy_superlink_is_asked_less_often(clock):
    assert calls_until(clock, 2.0, call=0.5) == [0.0, 1.5, 3.0]


class Link:
    """Each node answers at its time in `answers`, and has its start time in `starts()` while it is online."""

    def __init__(self, clock, answers, starts):
        self.clock, self.answers, self.starts, self.listings = clock, answers, starts, 0

    def get_nodes(self):
        self.listings += 1
        return [SimpleNamespace(node_id=node, last_activated_at=at) for node, at in self.starts().items()]

    def push_messages(self, messages):
        self.sent = {str(message.metadata.dst_node_id): message for message in messages}
        for key, message in self.sent.items():
            message.metadata.__dict__["_message_id"] = key
        return list(self.sent)

    def pull_messages(self, keys):
        due = [key for key in keys if self.clock.now >= self.answers.get(int(key), float("inf"))]
        return [Message(RecordDict(), reply_to=self.sent[key]) for key in due]

    def answered(self):
        replies = exchange.send(self, [Message(RecordDict(), node, "train") for node in (2, 3)], 600.0)
        return [reply.metadata.src_node_id for reply in replies]


def test_the_server_takes_quick_replies_at_once_and_without_listing_the_nodes_again(clock):
    link = Link(clock, {2: 0.5, 3: 0.2}, lambda: {2: "then", 3: "then"})
    assert (link.answered(), link.listings) == ([3, 2], 1)
    assert clock.now <= 0.7


@pytest.mark.parametrize("later", [{2: "then"}, {2: "then", 3: "again"}])
def test_the_server_does_not_wait_for_a_node_that_left_or_restarted(clock, later):
    link = Link(clock, {2: 0.5}, lambda: later if clock.now > 5 else {2: "then", 3: "then"})
    assert link.answered() == [2]
    assert 5 < clock.now < 7


def test_a_node_that_answers_and_then_leaves_is_heard(clock):
    link = Link(clock, {2: 0.5, 3: 20.0}, lambda: {2: "then"} | ({} if clock.now >= 20 else {3: "then"}))
    assert link.answered() == [2, 3]
