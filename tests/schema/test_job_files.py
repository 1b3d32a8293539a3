from pathlib import Path

import pytest

from silotune import InputError, load_job
from silotune.io.files import load_toml, split_overrides
from silotune.privacy.mechanisms import mechanism_of
from silotune.schema.job import Job
from silotune.schema.site import Site
from silotune.schema.split import SplitJob
from silotune.server_app.jobs import as_document, job_toml

JOB = """\
model = "some/model"
labels = ["nö", 1]
[data]
text = "{note}"
unit = "patient"
filter = { ward = "a" }
[domains.psychiatry]
epsilon = 0.5
[sites.north]
train = "north.csv"
epsilon = 2
[sites.south]
train = "/data/south.csv"
domain = "psychiatry"
unit = ""
"""
SITE = """\
name = "north"
policy = { models = ["m"] }
populations.ward = { epsilon = 3, unit = "row" }
datasets.default = { train = "x.csv", population = "ward", size = 100 }
"""
SENSELESS = ["nan", "inf", "-inf", "-1", "0", "true", '"2"']


@pytest.fixture
def path(tmp_path):
    (tmp_path / "job.toml").write_text(JOB, encoding="utf-8")
    return tmp_path / "job.toml"


def test_a_short_job_is_private_and_its_paths_start_at_its_folder(path, tmp_path):
    job = load_job(path)
    assert (job.privacy.mechanism, job.strategy, job.labels) == ("dp-sgd", "domain-dp-fedavg", ["nö", "1"])
    assert job.spec().budgets == {"north": 2.0, "south": 0.5}
    assert [site.train for site in job.sites.values()] == [str(tmp_path / "north.csv"), "/data/south.csv"]
    assert [site.over(job.data).unit for site in job.sites.values()] == ["patient", None]
    assert load_job(path, tmp_path.parent).sites["north"].train == str(tmp_path.parent / "north.csv")


def test_the_resolved_job_reads_back_the_same(path, tmp_path):
    job = load_job(path, overrides=["validation=public.csv", "validation.patience=2"])
    (tmp_path / "resolved.toml").write_text(job_toml(job), encoding="utf-8")
    again = load_job(tmp_path / "resolved.toml")
    assert again == job
    assert again.sites["north"].over(again.data).filter == {"ward": ["a"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_however_a_job_file_was_saved(path, encoding, newline):
    expected = load_job(path)
    path.write_bytes(JOB.replace("\n", newline).encode(encoding))
    assert load_job(path) == expected


@pytest.mark.parametrize("value", SENSELESS)
@pytest.mark.parametrize(
    "key",
    [
        *("privacy.epsilon", "privacy.delta", "privacy.clip_norm", "privacy.max_rows_per_unit", "privacy.scales.a"),
        *("sites.north.epsilon", "sites.north.size", "sites.north.lifetime_epsilon", "domains.psychiatry.epsilon"),
        *("training.batch_size", "training.local_steps", "rounds", "feedback.floor", "feedback.factor"),
        "evaluation.budget_share",
    ],
)
def test_every_privacy_field_of_a_job_refuses_senseless_values(path, key, value):
    with pytest.raises(InputError, match=f"`{key}`"):
        load_job(path, overrides=["feedback.threshold=0.5", "feedback.source=sites", f"{key}={value}"])


@pytest.mark.parametrize("value", SENSELESS)
@pytest.mark.parametrize(
    "key",
    [
        *("populations.ward.epsilon", "populations.ward.delta", "datasets.default.size"),
        *("policy.max_epsilon", "policy.max_delta", "policy.max_steps", "policy.max_rank"),
    ],
)
def test_every_privacy_field_of_a_site_refuses_senseless_values(tmp_path, key, value):
    (tmp_path / "site.toml").write_text(SITE)
    with pytest.raises(InputError, match=f"`{key}`"):
        load_toml(tmp_path / "site.toml", Site, [f"{key}={value}"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sites.north.epsilom=1"], "`sites.north`: unknown key 'epsilom'. Did you mean 'epsilon'?"),
        (["sites.north.domain=psychiatry"], "both `epsilon` and `domain`"),
        (["sites.south.domain=psychiatri"], "Did you mean 'psychiatry'?"),
        (['sites={"../up"={epsilon=1}}'], "a name takes"),
        (["sites.North.epsilon=1"], "differ only in case"),
        (["sites="], "no sites"),
        (["model="], "`model`: this key is required"),
        (['labels=["a","A"]'], "more than case"),
        (["task=generation"], "has no classes"),
        (["training.class_weights={no=2}"], "which is no label"),
        (["strategy=fedavg", "privacy.scales.a=2"], "no noise scales for its adapters"),
        (["feedback.threshold=0.5"], "needs a score"),
        (["data.unit_pattern=("], "not a regular expression"),
        (["format=2"], "`format`"),
        (["pooled=true"], "baseline with no privacy"),
        (['evaluation.metrics=["rouge_l"]'], "generates no answers"),
        (["validation=v.csv", "validation.metric=toxicity"], "has no toxicity"),
        (["validation=v.csv", "feedback={threshold=1, statistic='worst'}"], "no worst over sites"),
        (["validation=v.csv", "feedback={threshold=1, over='groups'}"], "needs a column"),
    ],
)
def test_a_mistake_is_named_with_its_fix(path, overrides, message):
    with pytest.raises(InputError) as error:
        load_job(path, overrides=overrides)
    assert message in str(error.value)


def test_overrides_from_a_run_config():
    assert split_overrides("a=1; b.c=[1, 2];") == ["a=1", " b.c=[1, 2]"]
    assert split_overrides('["a=x;y"]') == ["a=x;y"]


RECIPES = sorted(Path(__file__).parents[2].glob("recipes/*.toml"))
SPLIT_LEARNING = [recipe for recipe in RECIPES if recipe.stem.startswith("mixguard")]


@pytest.mark.parametrize("recipe", SPLIT_LEARNING, ids=lambda path: path.name)
def test_the_recipes_for_split_learning_are_valid(recipe):
    assert load_toml(recipe, SplitJob).data.train


@pytest.mark.parametrize("recipe", [path for path in RECIPES if path not in SPLIT_LEARNING], ids=lambda path: path.name)
def test_the_recipes_are_valid_private_jobs(recipe):
    # The memorization study measures what a model leaks when nothing protects it.
    assert mechanism_of(load_job(recipe)).accounted == (recipe.stem != "memorization")


@pytest.mark.parametrize(
    ("override", "fix"),
    [("populations.ward.unit=patient", "column that names the patient"), ("datasets.default.unit=id", "Remove")],
)
def test_a_data_set_protects_the_unit_of_its_population(tmp_path, override, fix):
    (tmp_path / "site.toml").write_text(SITE)
    assert load_toml(tmp_path / "site.toml", Site).datasets["default"].unit_name == "row"
    with pytest.raises(InputError, match=fix):
        load_toml(tmp_path / "site.toml", Site, [override])


@pytest.mark.parametrize("weight", ["0", "1e-40", "1e40"])
def test_a_class_weight_cannot_overflow_a_gradient(path, weight):
    with pytest.raises(InputError, match="class_weights"):
        load_job(path, overrides=[f"training.class_weights={{1={weight}}}"])


def test_data_sets_cannot_be_pooled_under_a_guarantee(tmp_path):
    (tmp_path / "site.toml").write_text(SITE)
    with pytest.raises(InputError, match="pooled_with"):
        load_toml(tmp_path / "site.toml", Site, ['datasets.default.pooled_with=["default"]'])


MINIMAL = {"model": "m", "labels": ["a", "b"], "sites": {name: {"epsilon": 1.0} for name in "xyz"}}


@pytest.mark.parametrize(
    ("keys", "staged"),
    [
        ({}, True),
        ({"lora": {"layers": 1}, "training": {"mode": "head", "max_length": 64}, "validation": "v.csv"}, True),
        ({"rounds": 3, "stages": {}}, True),
        ({"rounds": 3, "privacy": {"mechanism": "shared-noise"}}, True),
        ({"rounds": 3}, False),
        ({"training": {"learning_rate": 0.003}}, False),
        ({"privacy": {"clip_norm": 1.0}}, False),
        ({"strategy": "fedpower"}, False),
        ({"task": "generation", "labels": []}, True),
        ({"task": "generation", "labels": [], "training": {"learning_rate": 0.02}}, False),
        ({"stages": {}, "privacy": {"mechanism": "none"}}, False),
    ],
)
def test_only_a_job_that_says_nothing_of_local_steps_is_trained_in_stages(keys, staged):
    job = Job.model_validate(MINIMAL | keys)
    assert (job.stages is not None, job.training.local_steps) == (staged, 1 if staged else 4)
    assert job.privacy.mechanism == keys.get("privacy", {}).get("mechanism", "dp-sgd")
    assert Job.model_validate(as_document(job)).spec().digest == job.spec().digest


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"training": {"local_steps": 2}}, "Remove `training.local_steps`"),
        ({"server": {"secure_sum": False}}, "needs the secure sum"),
        ({"server": {"fraction": 0.5}}, "Remove `server.fraction`"),
        ({"defences": {"weight_noise": 0.1}}, "Remove `defences.weight_noise`"),
        ({"privacy": {"mechanism": "shared-noise", "dishonest_sites": 0}}, "greater than 0"),
        ({"privacy": {"dishonest_sites": 1}}, "is for mechanism"),
        ({"stages": {"adapter_share": 0.5}, "training": {"mode": "head"}}, "Remove `stages.adapter_share`"),
    ],
)
def test_what_shared_noise_does_not_cover_is_refused(keys, words):
    with pytest.raises(ValueError, match=words):
        Job.model_validate(MINIMAL | {"privacy": {"mechanism": "shared-noise"}} | keys)
