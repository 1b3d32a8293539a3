"""Generation jobs that leave the optimizer to the rule, from the job file to the adapter."""

import json

import numpy as np
import pytest
import safetensors.numpy

import silotune
from silotune.schema.job import Job
from silotune.schema.staging import without_stages
from silotune.server_app.jobs import as_document
from silotune.server_app.setup import prepare
from silotune.strategies.releases import fault_in_release, with_fitted_a
from silotune.strategies.stages import StagedTraining
from silotune.studies.arms import plan_arms
from silotune.training.architecture import Architecture
from silotune.training.weights import a_matrices, initial_weights
from tests import jobs

MINIMAL = {"model": "example/decoder", "task": "generation", "sites": {name: {"epsilon": 3.0} for name in jobs.SITES}}
SHARED = {"privacy": {"mechanism": "shared-noise"}}


def job_of(*changes):
    document = MINIMAL
    for each in changes:
        document = jobs.merged(document, each)
    return Job.model_validate(document)


def write(folder, model, **changes):
    job = jobs.write_generation_job(folder, model, sites=jobs.SITES, **changes)
    return job, ["training.local_steps=", "rounds=", "server.evaluate_every=0"]


@pytest.mark.parametrize("mechanism", [{}, SHARED])
def test_a_minimal_job_fits_a_and_takes_two_passes(mechanism):
    job = job_of(mechanism)
    assert (job.stages.fit_a, job.spec().trains_a, job.rounds * job.batch_size(1000)) == (True, False, 2000)
    assert Job.model_validate(as_document(job)).spec().digest == job.spec().digest


OWN_WAYS = [
    {"training": {"learning_rate": 0.02}},
    {"training": {"weight_decay": 0.1}},
    {"strategy": "fedsvd"},
    {"strategy": "fedpower"},
    {"privacy": {"scales": {"a": 2.0}}},
]


@pytest.mark.parametrize("own", [*OWN_WAYS, {"start_from": "runs/earlier"}, {"stages": {"fit_a": False}}])
def test_a_job_with_its_own_optimizer_or_a_keeps_them_also_once_it_is_stored(own):
    job = job_of(SHARED, own)
    for each in (job, Job.model_validate(as_document(job))):
        assert (each.has_own_optimizer("adapters"), each.rounds, each.batch_size(1000)) == (True, 41, 200)


@pytest.mark.parametrize("own", [*OWN_WAYS, {"task": "classification", "labels": ["no", "yes"]}])
def test_a_fit_that_would_be_ignored_or_undone_is_refused(own):
    with pytest.raises(ValueError, match=r"Remove `stages\.fit_a`"):
        job_of(own, {"stages": {"fit_a": True}})


def test_a_job_that_was_stored_before_the_rule_keeps_its_digest():
    stored = job_of(SHARED, {"rounds": 41, "stages": {"calibration_share": 0.0}})
    assert stored.spec().digest == "ecf884638d4442d9cbde9f29edab2c6d6d788c7d07140c5a0f09f2744eb6c204"


def test_the_baseline_without_privacy_takes_the_usual_local_steps():
    document = as_document(job_of())
    without_stages(document)
    document["privacy"]["mechanism"] = "none"
    baseline, plain = Job.model_validate(document), job_of({"privacy": {"mechanism": "none"}})
    assert (baseline.stages, baseline.rounds, baseline.training) == (None, plain.rounds, plain.training)


def test_the_plan_warns_of_a_job_that_is_weaker_than_any_known_to_learn(tmp_path, model_of):
    job, minimal = write(tmp_path, model_of("qwen2"), patients=10, **SHARED)
    for size, warned in ((20, True), (2000, False)):
        sizes = [f"sites.{name}.size={size}" for name in jobs.SITES]
        warnings = silotune.plan(job, overrides=[*minimal, *sizes]).warnings
        assert any("may learn little" in each for each in warnings) == warned


def test_a_minimal_job_learns(tmp_path, model_of):
    job, minimal = write(tmp_path, model_of("qwen2"), patients=60, **SHARED)
    north = silotune.run(job, out=tmp_path / "run", overrides=minimal).summary.sites["north"]
    assert north.metrics.loss < north.initial_metrics.loss - 0.7


def test_a_resumed_run_keeps_the_a_that_the_first_round_fitted(tmp_path, model_of):
    class Stop(silotune.Watcher):
        def finished_round(self, result):
            raise KeyboardInterrupt

    job, minimal = write(tmp_path, model_of("llama"), patients=10, keep_rounds=True, stages={})
    overrides = [*minimal, "rounds=3"]
    with pytest.raises(KeyboardInterrupt):
        silotune.run(job, out=tmp_path / "run", overrides=overrides, watcher=Stop())
    silotune.run(job, out=tmp_path / "run", overrides=overrides, resume=True)
    first, _, last = map(safetensors.numpy.load_file, sorted((tmp_path / "run").rglob("round-*.safetensors")))
    for name, drawn in initial_weights(Architecture.of(silotune.load_job(job, overrides=overrides)), 0).items():
        assert (np.array_equal(first[name], last[name]), np.allclose(last[name], drawn)) == ("lora_A" in name, False)


def test_the_server_needs_every_a_at_first_and_one_wild_site_does_not_choose_it(model_of):
    spec = job_of({"model": model_of("llama")}).spec()
    architecture = Architecture.of(spec)
    training, weights = StagedTraining(spec, architecture), initial_weights(architecture, 0)
    release, fitted = {"release": np.zeros(training.length(1), "f")}, a_matrices(architecture, weights)
    assert "is missing" in fault_in_release(training, 1, weights, release)
    assert fault_in_release(training, 1, weights, release | fitted) is None
    trained = {name: value + 1 for name, value in weights.items()}
    assert "does not belong" in fault_in_release(training, 2, trained, release | fitted)

    factors = {"north": 1e9, "south": 2, "east": 2}
    replies = {site: {name: factor * a for name, a in fitted.items()} for site, factor in factors.items()}
    np.testing.assert_equal(with_fitted_a(training, weights, replies), weights | replies["south"])


def test_a_comparison_of_strategies_leaves_the_fit_out_where_they_turn_a(tmp_path, model_of):
    job, minimal = write(tmp_path, model_of("llama"), compare={"arms": ["job"], "strategies": ["fedsvd"]})

    def load(more):
        return silotune.load_job(job, overrides=[*minimal, *more])

    arms, _ = plan_arms(prepare(load([])), load)
    assert {arm.name: arm.job.stages.fit_a for arm in arms} == {"job": True, "fedsvd": False}


def test_a_job_that_starts_from_an_adapter_must_agree_with_it_about_the_fit(tmp_path, model_of, caplog):
    job, minimal = write(tmp_path, model_of("llama"), patients=4, stages={})
    for name, more in (("fitted", []), ("drawn", ["stages.fit_a=false"])):
        silotune.run(job, out=tmp_path / name, overrides=[*minimal, "rounds=1", *more])
    with pytest.raises(silotune.InputError, match="has no fitted A"):
        silotune.plan(job, overrides=[*minimal, "start_from=drawn", "stages.fit_a=true"])
    silotune.plan(job, overrides=[*minimal, "start_from=fitted", "stages.fit_a=true"])
    assert "may undo" not in caplog.text
    silotune.plan(job, overrides=[*minimal, "start_from=fitted"])
    assert "may undo" in caplog.text


def test_a_comparison_does_not_score_a_post_that_another_site_trains_on(tmp_path, model_of):
    posts = {"north": "abc", "north-test": "xyz", "south": "xye", "south-test": "pq"}
    for name, held in posts.items():
        (tmp_path / f"{name}.csv").write_text("q,a\n" + "".join(f"post {post} at {name},mild\n" for post in held))
    sites = "".join(f'{n} = {{train = "{n}.csv", test = "{n}-test.csv", epsilon = 3.0}}\n' for n in ("north", "south"))
    (tmp_path / "job.toml").write_text(
        f'model = "{model_of("llama")}"\ntask = "generation"\ncompare.arms = ["base"]\n'
        f'data = {{prompt = "{{q}}", response = "{{a}}", unit = "q", unit_pattern = "post (.)"}}\n[sites]\n{sites}'
    )
    result = silotune.compare(tmp_path / "job.toml", out=tmp_path / "out")
    assert "2 held-out rows of north are not scored, because a site trains on their units." in result.comparison.notes
    scored = json.loads((tmp_path / "out/arms/base/seed-1/evaluation.json").read_text())["sites"]
    assert (scored["north"]["rows"], scored["south"]["rows"]) == (1, 2)
