"""Whole runs in stages, with each site's own noise and with shared noise."""

import numpy as np
import pytest
import safetensors.numpy

import silotune
from silotune.privacy.stream import SecureStream
from silotune.strategies import DomainDPFedAvg
from silotune.strategies.adapter_descent import AdapterDescent
from silotune.strategies.noisy_sum import MeanGradient
from silotune.training.architecture import Architecture
from silotune.training.stage_sums import trained_slots
from silotune.training.weights import initial_weights
from tests import jobs
from tests.client_app.sharing import NAMES, Sharing
from tests.privacy.independent import epsilon_between

STAGED = {"rounds": 9, "training": {"local_steps": None}, "stages": {}}
SHARED = {"privacy": {"mechanism": "shared-noise"}}


def write(folder, model, *changes, sites=jobs.SITES, **more):
    merged = STAGED
    for each in (*changes, more):
        merged = {**jobs.merged(merged, each), "training": merged["training"] | each.get("training", {})}
    return jobs.write_job(folder, model, sites=sites, **merged)


def tensors(result):
    return safetensors.numpy.load_file(result.adapter / "adapter_model.safetensors")


@pytest.fixture
def noiseless(monkeypatch):
    normal = SecureStream.normal
    monkeypatch.setattr(SecureStream, "normal", lambda *given: normal(*given) * 0)


@pytest.fixture
def sites(tmp_path, model_of):
    return Sharing(tmp_path, model_of("bert"))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_minimal_job_learns_in_stages_and_spends_its_budget_exactly(tmp_path, model_of, family):
    job = jobs.write_job(tmp_path, model_of(family), patients=300, rounds=None, training=None, lora=None)
    summary = silotune.run(job, out=tmp_path / "run").summary
    assert (summary.rounds, [*summary.stages][:2]) == (41, ["centre", "head"])
    assert summary.fairness["accuracy"].mean > 0.75
    low, high = epsilon_between(summary.sites["north"].privacy.events)
    assert low <= 4.0 <= high + 0.02
    assert summary.sites["north"].privacy.epsilon_if_all_collude is None


def test_a_shared_run_states_both_epsilons_everywhere(tmp_path, model_of):
    job = write(tmp_path, model_of("bert"), SHARED, privacy={"epsilon": 2.0}, patients=300)
    plan, result = silotune.plan(job), silotune.run(job, out=tmp_path / "run")
    stated = result.summary.sites["north"].privacy
    assert (stated.epsilon, stated.epsilon_if_all_collude, stated.dishonest_sites) == (2.0, 2.95, 1)
    assert (plan.sites["north"].guarantee, plan.stages) == (stated.statement, result.summary.stages)
    assert plan.sites["north"].events[0] == stated.events[0].times(1)
    assert any("1.22 times" in note and "1.73 times" in note for note in plan.notes)
    for text in (result.report.read_text(), (result.adapter / "README.md").read_text(), " ".join(plan.notes)):
        assert "holds if at most 1 other site is dishonest" in text
    assert all("2.95" in file.read_text() for file in (result.report, result.adapter / "README.md"))
    assert result.summary.fairness["accuracy"].mean > 0.75


def test_the_masks_change_nothing_and_a_resumed_run_is_the_same_run(tmp_path, model_of, noiseless):
    class Stop(silotune.Watcher):
        def finished_round(self, result):
            if result.round in (3, 7):
                raise KeyboardInterrupt

    whole = {"stages": {"adapter_share": 0.5}, "training": {"batch_share": 1.0}, "compute": {"precision": "fp32"}}
    plain = silotune.run(write(tmp_path, model_of("bert"), whole), out=tmp_path / "plain")
    job = write(tmp_path, model_of("bert"), whole, server={"secure_sum": True})
    for resume in (False, True):
        with pytest.raises(KeyboardInterrupt):
            silotune.run(job, out=tmp_path / "masked", resume=resume, watcher=Stop())
    masked = tensors(silotune.run(job, out=tmp_path / "masked", resume=True))
    assert any(value.any() for name, value in masked.items() if "lora_B" in name)
    for name, value in tensors(plain).items():
        np.testing.assert_allclose(masked[name], value, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("strategy", ["domain-dp-fedavg", "ffa-lora", "fedsvd", "fedpower"])
def test_every_strategy_trains_its_adapters_under_shared_noise(tmp_path, model_of, strategy):
    job = write(tmp_path, model_of("bert"), SHARED, strategy=strategy, stages={"adapter_share": 0.5}, patients=200)
    result = silotune.run(job, out=tmp_path / "run")
    assert all(value.any() for name, value in tensors(result).items() if "lora_B" in name)
    assert result.summary.fairness["accuracy"].mean > 0.7
    stated = result.summary.sites["north"].privacy
    assert epsilon_between(stated.events)[0] <= 4.0
    low, high = epsilon_between([event.if_all_collude for event in stated.events])
    assert low <= stated.epsilon_if_all_collude <= high + 0.03


def test_generation_has_only_the_adapters_stage(tmp_path, model_of):
    changes = {"training": {"local_steps": None, "learning_rate": 0.02}, "rounds": 6, "patients": 200} | SHARED
    job = jobs.write_generation_job(tmp_path, model_of("qwen2"), sites=jobs.SITES, **changes)
    summary = silotune.run(job, out=tmp_path / "run").summary
    assert list(summary.stages) == ["adapters"]
    assert summary.sites["north"].metrics.loss < summary.sites["north"].initial_metrics.loss


def test_domain_budgets_noisy_scores_and_feedback_stay_within_each_budget(tmp_path, model_of):
    budgets = {"north": {"domain": "strict", "release": "noisy"}, "south": {"release": "noisy"}}
    feedback = {"threshold": 2.0, "factor": 0.7, "source": "sites"}
    job = write(
        tmp_path, model_of("bert"), SHARED, site=budgets, domains={"strict": {"epsilon": 1.0}}, feedback=feedback
    )
    summary = silotune.run(job, out=tmp_path / "run").summary
    assert summary.stopped_early == "every site has spent its budget"
    for name, budget in (("north", 1.0), ("south", 4.0), ("east", 4.0)):
        stated = summary.sites[name].privacy
        assert (stated.epsilon, stated.order) == (budget, None)
        assert 0.7 * budget < epsilon_between(stated.events)[0] <= budget
    assert {event.dishonest_sites for event in summary.sites["north"].privacy.events} == {1, None}
    assert summary.sites["north"].metrics.noise


def test_plan_names_the_labels_that_shared_noise_serves_worse(tmp_path, model_of):
    own = {"north": {"labels": ["urgent", "fever"]}, "south": {"labels": ["urgent"]}, "east": {"labels": ["urgent"]}}
    several = {"task": "multi-label", "labels": ["urgent", "fever"], "site": own, "patients": 300}
    job = write(tmp_path, model_of("bert"), SHARED, several)
    (note,) = (note for note in silotune.plan(job).notes if "supervise" in note)
    assert ("fever" in note, "urgent" in note) == (True, False)
    labels = silotune.run(job, out=tmp_path / "run").summary.sites["north"].metrics.labels
    assert min(labels["urgent"].auroc, labels["fever"].auroc) > 0.7


def test_a_rate_that_the_job_sets_is_the_one_that_is_used(tmp_path, model_of, noiseless):
    def head(out, **training):
        job = write(tmp_path, model_of("bert"), rounds=2, training={"optimizer": "sgd", **training})
        return tensors(silotune.run(job, out=tmp_path / out))["base_model.model.classifier.weight"]

    np.testing.assert_allclose(head("double", head_learning_rate=1.0), 2 * head("default"), rtol=1e-3, atol=1e-6)


def releases(events):
    return sorted(event.model_dump_json(exclude={"steps"}) for event in events for _ in range(event.steps))


def test_a_dropout_costs_the_others_one_release_and_no_privacy(sites):
    def lose(site, request, reply):
        return None if (site, request.round) == ("west", 3) and request.attempt else reply

    summary = sites.play(tamper=lose)
    assert [name for name, site in sites.rounds[2]["sites"].items() if site["dropped"]] == ["west"]
    assert [each["sites"]["north"]["steps"] for each in sites.rounds] == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert [each["sites"]["west"]["steps"] for each in sites.rounds] == [1, 1, 0, 1, 1, 1, 1, 1, 1]
    events = sites.north.ledger.events("ward")
    assert releases(events) == releases(summary.sites["north"].privacy.events)
    assert {round((event.noise_multiplier / event.own_noise_multiplier) ** 2) for event in events} == {3, 4}
    assert epsilon_between(events)[0] <= 2.0


@pytest.mark.parametrize("attempt", [1, 2])
def test_a_server_that_dies_in_mid_round_resumes(sites, attempt):
    def die(site, request, reply):
        if request.round == 3 and request.attempt and request.attempt.number == attempt and site == NAMES[-1]:
            raise KeyboardInterrupt
        return None if (site, request.round) == ("west", 3) and attempt == 2 else reply

    with pytest.raises(KeyboardInterrupt):
        sites.play(tamper=die)
    summary = sites.play(resume=True)
    assert (summary.status, summary.rounds, sites.north.charged()) == ("completed", 9, 9)
    # The first attempt's stored bytes are sent again. A second attempt stays charged, and costs a later step.
    assert summary.sites["north"].steps == (9 if attempt == 1 else 8)
    card = (sites.hospital.adapter() / "README.md").read_text()
    assert all(words in card for words in ("no epsilon for them", "`start_from`", "lifetime epsilon holds only if"))


def test_a_strategy_of_ones_own_still_combines_under_flowers_loop(tmp_path, model_of):
    class Halving(DomainDPFedAvg):
        def combine(self, server_round, weights, updates):
            rounds.append(server_round)
            return {name: value + updates[0].change[name] / 2 for name, value in weights.items()}

    rounds, model = [], model_of("bert")
    files = [jobs.write_hospital(tmp_path / name, name, model) for name in jobs.SITES]
    job = silotune.load_job(jobs.write_remote_job(tmp_path, model, jobs.SITES, **STAGED | {"rounds": 3}))
    with jobs.federation(files) as grid:
        strategy = Halving(job.spec())
        result = strategy.start(grid, strategy.initial_arrays(), num_rounds=job.rounds)
    assert rounds == [2, 3]
    assert result.arrays["classifier.weight"].numpy().any()


@pytest.mark.parametrize(
    ("epsilon", "share", "least", "most"), [(2.0, 0.0, 4.21, 4.23), (8.0, 0.0, 18.5, 18.6), (2.0, 0.5, 4.23, 5.0)]
)
def test_someone_at_two_sites_is_a_group_under_one_noise(tmp_path, model_of, epsilon, share, least, most):
    twice = {"site": {"south": {"train": "north.csv"}}, "stages": {"adapter_share": share}}
    plan = silotune.plan(write(tmp_path, model_of("bert"), SHARED, twice, privacy={"epsilon": epsilon}))
    (group,) = (each for each in plan.shared_records if each.sites == ["north", "south"])
    assert least <= group.epsilon <= most
    assert group.delta == 2e-5


@pytest.mark.parametrize(("size", "epsilon", "share"), [(50, 2.0, 0.0), (5000, 0.05, 0.0), (5000, 2.0, 0.5)])
def test_the_adapters_get_a_share_only_where_sizes_and_budgets_can_pay_for_it(tmp_path, model_of, size, epsilon, share):
    declared = {name: {"size": size, "epsilon": epsilon} for name in jobs.SITES}
    plan = silotune.plan(write(tmp_path, model_of("bert"), SHARED, site=declared))
    assert (plan.stages["adapters"].budget_share if "adapters" in plan.stages else 0) == share
    assert ("too small" in " ".join(plan.notes)) == (share == 0)


def test_a_step_that_ruins_the_model_is_taken_back_and_later_ones_are_shorter(tmp_path, model_of):
    spec = silotune.load_job(write(tmp_path, model_of("bert"))).spec()
    architecture, state = Architecture.of(spec), {}
    places = np.concatenate(
        [np.arange(architecture.size)[slot.span] for slot in trained_slots(architecture, spec, "adapters")]
    )
    direction, ratio = np.full(len(places), len(places) ** -0.5), np.full(len(places), 1e5)

    def step(weights, length):
        gradient = MeanGradient(length * direction, ratio, ratio, architecture, places)
        return AdapterDescent(spec, architecture, 1.0, state).step(weights, gradient, 0, 20)

    start = initial_weights(architecture, 0)
    first = step(start, 0.05)
    back = step(first, 0.5)
    again = step(back, 0.05)
    for name in start:
        np.testing.assert_array_equal(back[name], start[name])
        np.testing.assert_allclose(again[name] - start[name], (first[name] - start[name]) / 2, rtol=1e-4)
    assert all(value.any() for name, value in first.items() if "lora_B" in name)
