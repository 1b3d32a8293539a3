import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy.stats import chisquare

import silotune
from silotune.privacy.keys import make_roster_key
from silotune.privacy.secure_sum import RESOLUTION, Masks, encode, public_key
from silotune.protocol import masked, wire
from silotune.protocol.update import Update
from silotune.schema.messages import Attempt, Reply, Request
from silotune.strategies.averaging import mean_update
from tests import jobs
from tests.client_app.operator import Operator

NAMES = ("north", "south", "east", "west")
SECURE = {"server": {"secure_sum": True}}
EVERYONE = SECURE | {"sites": {name: {"epsilon": 2.0} for name in NAMES}}


class Sites:
    def __init__(self, folder, model, **policy):
        self.folder, self.model = folder, model
        self.roster = {name: public_key(make_roster_key(folder / name / "keys")) for name in NAMES}
        policy["mechanisms"] = ["dp-sgd", "none"]
        self.files = [jobs.write_hospital(folder / n, n, model, roster=self.roster, policy=policy) for n in NAMES]
        self.north = Operator(folder / "north", model)

    def mask(self, number=1, cohort=NAMES, job=None, **request):
        keys = cohort if isinstance(cohort, dict) else {name: self.roster[name] for name in cohort}
        attempt = Attempt(number=number, cohort=keys)
        return self.north.send("train", job=EVERYONE | (job or {}), attempt=attempt, **request)

    def play(self, out, lose=lambda site, request: False, **changes):
        def tamper(message, reply):
            request = wire.body(message.content, Request)
            return None if lose(NAMES[message.metadata.dst_node_id - 2], request) else reply

        self.grid = jobs.Federation(self.files, tamper)
        self.grid.run_job(jobs.write_remote_job(self.folder, self.model, NAMES, **changes), self.folder / out)
        lines = (self.folder / out / "metrics.jsonl").read_text().splitlines()
        self.dropped = [{name for name, site in json.loads(x)["sites"].items() if site["dropped"]} for x in lines]
        return safetensors.numpy.load_file(self.folder / out / "adapter/adapter_model.safetensors")


@pytest.fixture
def sites(tmp_path, model_of):
    return Sites(tmp_path, model_of("bert"))


def uniform(words):
    """Bytes at each of the eight places are even. A true mask fails this once in a hundred million times."""
    places = words.view(np.uint8).reshape(-1, 8).T >> 3
    return all(chisquare(np.bincount(place, minlength=32)).pvalue > 1e-9 for place in places)


def masked_updates(sizes, scale=1.0):
    chance, keys = np.random.default_rng(0), {str(at): X25519PrivateKey.generate() for at in range(len(sizes))}
    cohort = {name: public_key(key) for name, key in keys.items()}
    plain = [
        Update(
            {"w": chance.normal(0, scale, (50, 4)), "head": chance.normal(0, scale, (3, 5))},
            size,
            [True, at < 2, False],
        )
        for at, size in enumerate(sizes)
    ]
    hidden = [
        replace(update, change=masked.mask(update, {"head"}, Masks(name, key, cohort, "label")))
        for update, (name, key) in zip(plain, keys.items(), strict=True)
    ]
    return plain, hidden, {"w": (50, 4), "head": (3, 5)}


@pytest.mark.parametrize(("sizes", "scale"), [([1, 1, 1], 1e-6), ([40, 500, 9, 10**6], 1.0), ([10**6] * 3, 2000.0)])
def test_the_sum_is_the_plain_one_within_the_stated_rounding(sizes, scale):
    plain, hidden, shapes = masked_updates(sizes, scale)
    got = masked.unmask(hidden, shapes, {"head"})
    assert got.supervised == [True, True, False]
    for name, value in mean_update(plain, {"head"}).items():
        np.testing.assert_allclose(got.change[name], value, rtol=2**-23, atol=RESOLUTION / 2 / min(sizes))


def test_overflow_and_masks_that_do_not_cancel_are_errors():
    for value in (2.0**62 * RESOLUTION / 3, np.nan, -np.inf):
        with pytest.raises(OverflowError):
            encode(np.array([value]), 3)
    with pytest.raises(silotune.RunError, match="withheld"):
        masked_updates([1, 1, 1], 1e5)
    _, hidden, shapes = masked_updates([5, 5, 5, 5])
    with pytest.raises(silotune.RunError, match="do not cancel"):
        masked.unmask(hidden[1:], shapes, {"head"})
    hidden[0].change["masked"][0] += np.uint64(2**60)
    with pytest.raises(silotune.RunError, match="wrong update"):
        masked.unmask(hidden, shapes, {"head"})


@pytest.mark.parametrize("strategy", ["fedavg", "domain-dp-fedavg", "ffa-lora", "fedsvd"])
def test_a_round_equals_the_plain_one_and_takes_no_more_messages(sites, strategy):
    job = {"privacy": {"mechanism": "none"}, "strategy": strategy, "rounds": 1}
    plain, sent = sites.play("plain", **job), len(sites.grid.requests)
    secure = sites.play("secure", **job | SECURE)
    assert len(sites.grid.requests) == sent
    for name, value in plain.items():
        if strategy != "fedsvd" or "lora_" not in name:
            np.testing.assert_allclose(secure[name], value, rtol=1e-6, atol=1e-9)
        elif "lora_B" in name:
            # Rounding may flip the sign of a singular vector, in both factors.
            a = name.replace("lora_B", "lora_A")
            np.testing.assert_allclose(secure[name] @ secure[a], value @ plain[a], atol=1e-8)


def test_what_the_server_gets_is_uniform_and_so_is_every_difference(sites):
    seen = []
    for options in ({}, {"number": 2}, {"number": 2, "cohort": NAMES[:3]}, {"round": 2}, {"run": "b" * 32}):
        # Each call opens the site afresh from its files, as a restart does.
        assert sites.mask(**options).steps == 2
        seen.append(sites.north.tensors["masked"])
    assert all(map(uniform, seen))
    assert all(uniform(one - other) for at, one in enumerate(seen) for other in seen[:at])
    sites.north.send("train", run="c" * 32)
    assert not uniform(encode(np.concatenate([value.ravel() for value in sites.north.tensors.values()]), 4))


def test_a_dropout_costs_one_more_attempt_and_no_more_budget(sites):
    sites.play("run", lambda site, request: (site, request.round) == ("west", 1), **SECURE)
    assert sites.dropped == [{"west"}, set()]
    assert sites.north.charged() == 4
    attempts = [wire.body(message.content, Request).attempt for message in sites.grid.requests]
    assert [(a.number, len(a.cohort)) for a in attempts if a] == [(1, 4)] * 4 + [(2, 3)] * 3 + [(1, 4)] * 4
    updates = [wire.unpack(reply.content, Reply)[1] for reply in sites.grid.replies]
    assert {name for update in updates for name in update} == {"masked"}


def test_without_privacy_a_dropout_costs_the_round_and_a_site_answers_once(sites):
    plain = {"privacy": {"mechanism": "none"}}
    gone = []

    def lose(site, request):
        gone.extend([site] if site == "west" and request.round else [])
        return site in gone

    sites.play("run", lose, rounds=3, **SECURE | plain)
    assert sites.dropped == [set(NAMES), {"west"}, {"west"}]
    assert sites.mask(job=plain).steps == 2
    assert sites.mask(2, NAMES[:3], job=plain).rule == "attempt"


def test_too_many_dropouts_end_the_run(sites):
    with pytest.raises(silotune.RunError, match="too few for a secure sum"):
        sites.play("run", lambda site, ask: site in NAMES[2:] and ask.round, server={"secure_sum": True, "quorum": 2})


def test_a_swapped_key_or_a_small_cohort_is_refused_at_no_cost(sites):
    forged = public_key(X25519PrivateKey.generate())
    assert sites.mask(cohort=sites.roster | {"south": forged}).rule == "roster"
    assert sites.mask(cohort=NAMES[:2]).rule == "min_cohort"
    assert sites.mask(cohort=NAMES[1:]).rule == "cohort"
    assert sites.mask(cohort=sites.roster | {"stranger": forged}).rule == "cohort"
    assert sites.north.send("train", job=EVERYONE).rule == "cohort"
    assert sites.north.send("query", job=SECURE).rule == "min_cohort"
    sites.files[1].write_text(sites.files[1].read_text().replace(sites.roster["east"], forged))
    with pytest.raises(silotune.InputError, match="'south' has pinned a roster key that 'east' does not hold"):
        sites.play("run", **SECURE)
    assert sites.north.charged() == 0


def test_a_label_never_hides_a_second_vector(sites, monkeypatch):
    feedback = {"feedback": {"threshold": 1.0, "source": "sites"}, "rounds": 4}
    sites.mask(job=feedback)
    first = sites.north.tensors["masked"]
    sites.mask(job=feedback)
    assert np.array_equal(sites.north.tensors["masked"], first)
    assert (sites.mask(job=feedback, noise_factor=0.9).rule, sites.north.charged()) == ("label", 2)
    # Two requests at once would both pass the early check.
    monkeypatch.setattr("silotune.privacy.outbound_log.OutboundLog.check_label", lambda *_, **__: None)
    assert (sites.mask(job=feedback, noise_factor=0.9).rule, sites.north.tensors) == ("label", {})


def test_a_policy_can_require_it(tmp_path, model_of):
    sites = Sites(tmp_path, model_of("bert"), require_secure_sum=True)
    assert sites.north.send("train").rule == "require_secure_sum"
    assert sites.mask().steps == 2


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"strategy": "fedpower"}, "their sum does not give"),
        ({"strategy": "fedpower", "privacy": {"mechanism": "powerdp"}}, "must see them"),
    ],
)
def test_a_strategy_that_is_not_linear_is_refused(tmp_path, model_of, job, reason):
    with pytest.raises(silotune.InputError, match=reason):
        silotune.load_job(jobs.write_job(tmp_path, model_of("bert"), **job | SECURE))


def test_a_simulation_masks_too_and_its_plan_says_what_is_not_hidden(tmp_path, model_of):
    data = {"label": None, "labels": ["urgent"]}
    changes = {"task": "multi-label", "labels": ["urgent", "fever"], "data": data, "rounds": 1} | SECURE
    job = jobs.write_job(
        tmp_path, model_of("bert"), jobs.SITES, site={"east": {"labels": ["urgent", "fever"]}}, **changes
    )
    warning = "The secure sum does not hide the head's row for 'fever', which only east trains."
    assert warning in silotune.plan(job).warnings
    assert warning in silotune.run(job, out=tmp_path / "run").summary.caveats
    assert silotune.Hospital(tmp_path / "run/sites/east").log()[0][1].label


def interrupted_and_resumed(sites, stop, between=lambda: None, **changes):
    """`stop` gets each message's type, round and site, once that site has answered."""
    job = jobs.write_remote_job(sites.folder, sites.model, NAMES, rounds=3, **SECURE | changes)

    def tamper(message, reply):
        if stop(message.metadata.message_type, message.metadata.group_id, NAMES[message.metadata.dst_node_id - 2]):
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        jobs.Federation(sites.files, tamper).run_job(job, sites.folder / "run")
    between()
    jobs.Federation(sites.files).run_job(job, sites.folder / "run", resume=True)
    lines = (sites.folder / "run/metrics.jsonl").read_text().splitlines()
    return [sum(bool(site["dropped"]) for site in json.loads(line)["sites"].values()) for line in lines]


def test_a_run_that_stopped_after_its_scores_were_charged_resumes(tmp_path, model_of):
    sites = Sites(tmp_path, model_of("bert"), evaluation="noisy")
    assert interrupted_and_resumed(sites, lambda *at: at == ("evaluate", "2", "west")) == [0, 0, 0]
    assert [run.steps for run in silotune.Hospital(sites.files[0]).ledger().runs] == [3 * 2 + 3]


def test_without_dp_sgd_resuming_with_another_cohort_loses_only_that_round(sites):
    west = silotune.Hospital(sites.files[3])

    def stop(*at):
        if at == ("train", "1", "north"):
            west.pause()
        return at == ("train", "2", "east")

    dropped = interrupted_and_resumed(sites, stop, lambda: west.pause(False), privacy={"mechanism": "none"})
    assert dropped[1:] == [4, 0]


def test_powerdp_cannot_pass_for_a_secure_sum(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy={"mechanisms": ["powerdp"], "require_secure_sum": True})
    job = jobs.write_remote_job(tmp_path, operator.model, NAMES, strategy="fedpower", privacy={"mechanism": "powerdp"})
    spec = silotune.load_job(job).spec()
    spec = spec.model_copy(update={"server": spec.server.model_copy(update={"secure_sum": True})})
    assert (operator.send("train", spec=spec).rule, operator.tensors) == ("secure_sum", {})
