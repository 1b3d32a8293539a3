"""Private statistics: their sensitivity, their error bars, and their charge."""

import json
import random

import numpy as np
import pytest

import silotune
from silotune.data.record import Record, Span
from silotune.errors import InputError
from silotune.eval import counting
from silotune.privacy.ledger import Ledger
from silotune.privacy.plan import Plan
from silotune.protocol.records import Records
from silotune.schema.spec import Recipe
from silotune.schema.stats import TOTAL
from silotune.server_app.stats import collect, counting_spec, stats_job
from tests import jobs
from tests.privacy.independent import epsilon_between

MANY = [f"c{n}" for n in range(30)]
TASKS = {
    "classification": ({"labels": MANY}, lambda chance: {"label": chance.randrange(30)}),
    "multi-label": (
        {"labels": MANY},
        lambda chance: {"codes": tuple(chance.sample(range(30), chance.choice([1, 30])))},
    ),
    "entities": ({"labels": MANY}, lambda chance: {"spans": tuple(Span(n, n + 1, n % 30) for n in range(90))}),
    "regression": ({"range": [0.0, 5.0]}, lambda chance: {"value": chance.choice([-1e30, 0.0, 5.0, 1e30])}),
    "generation": ({}, lambda chance: {}),
}


@pytest.mark.parametrize("task", TASKS)
def test_one_more_patient_moves_the_sum_by_no_more_than_is_charged(task):
    (keys, answer), chance = TASKS[task], random.Random(0)
    recipe = Recipe(model="m", task=task, **keys)
    bound = counting.unit_norm(recipe)

    def rows(unit, count):
        return [Record(0, unit, "x" * chance.choice([1, 9000]), **answer(chance)) for _ in range(count)]

    def total(records, unusable, clip):
        return counting.clipped_total(
            recipe, records, unusable, lambda row: len(row.text), Plan(9, 1.0, 1.0, clip, 99, 1)
        )

    others, moves = [row for unit in "abc" for row in rows(unit, 3)], []
    for count, broken in [(1, 0)] * 6 + [(40, 0), (2, 50), (0, 7)]:
        new = rows("new", count)
        # With the clip out of reach, the bound holds by itself, so clipping biases no count.
        free, tight = ((total(others + new, ["new"] * broken, c) - total(others, [], c)).norm() for c in (1e3, 0.1))
        assert tight <= 0.1
        moves.append(free)
    assert bound * 0.99 < max(moves) <= bound * (1 + 1e-6)


def hospitals(folder, model, **changes):
    folder.mkdir(exist_ok=True)
    wrong = [[f"odd-{n}", "the note", "unsure", 0, 0] for n in range(10)]
    return [jobs.write_hospital(folder / name, name, model, wrong, **changes) for name in jobs.SITES]


def spec_of(folder, model, epsilon, **changes):
    job = silotune.load_job(jobs.write_remote_job(folder, model, jobs.SITES, **changes))
    return counting_spec(stats_job(job, epsilon).spec())


@pytest.mark.parametrize("mechanism", ["dp-sgd", "shared-noise"])
def test_the_true_counts_lie_within_the_error_bars_95_times_in_100(tmp_path, model_of, mechanism):
    labels = [*jobs.SIGNS, *(f"absent{n}" for n in range(300))]
    changes = {"labels": labels, "privacy": {"mechanism": mechanism}, "training": None}
    job = jobs.write_job(tmp_path, model_of("bert"), jobs.SITES, 200, **changes)
    runs = [silotune.stats(job, epsilon=2.0, out=tmp_path / str(n)).stats for n in range(5)]
    assert list(runs[0].counts) == ([TOTAL] if mechanism == "shared-noise" else [*jobs.SITES, TOTAL])
    absent = [count for run in runs for label, count in run.counts[TOTAL].labels.items() if label not in jobs.SIGNS]
    # Of 1,500 draws, so the bounds are five deviations away.
    assert 0.92 < np.mean([count.low < 0 < count.high for count in absent]) < 0.978
    total = runs[0].counts[TOTAL]
    margin = total.usable.high - total.usable.value
    assert total.usable.value == pytest.approx(600, abs=3 * margin)
    assert total.lengths["up to 32"].value == pytest.approx(600, abs=3 * margin)
    assert total.labels["urgent"].value == pytest.approx(300, abs=3 * margin + 30)
    assert runs[0].suggested["training.max_length"] == 32


def test_the_usable_shares_interval_covers_it():
    recipe, chance = Recipe(model="m", task="generation"), np.random.default_rng(0)
    truth = np.array([90.0, 30.0, *[0.0] * 9])
    shares = [counting.estimates(recipe, chance.normal(truth, 15), 15, ()).usable_share for _ in range(2000)]
    assert np.mean([share.low <= 0.75 <= share.high for share in shares if share]) == pytest.approx(0.95, abs=0.015)


def test_real_sites_approve_them_are_charged_once_and_count_their_unusable_rows(tmp_path, model_of):
    model, changes = model_of("bert"), {"populations": {"ward": {"epsilon": 900.0}}, "policy": {"approval": "manual"}}
    files, spec = hospitals(tmp_path, model, **changes), spec_of(tmp_path, model, 300.0)

    def approve(_):
        for file in files:
            (request,) = silotune.Hospital(file).jobs()
            assert "noisy counts" in request.plan["Leaves"]
            assert not Ledger(file.with_name("ledger.sqlite")).populations()
            silotune.Hospital(file).approve(request.digest)

    with jobs.federation(files) as grid:
        north = collect(grid, spec, Records(), approve).counts["north"]
        assert (north.usable.value, north.unusable.value) == pytest.approx((40, 10), abs=1)
        asked = next(message for message in grid.requests if message.metadata.message_type == "train")
        first, again = (str(grid.send_and_receive([asked])[0].content.array_records) for _ in range(2))
    assert first == again
    (event,) = Ledger(files[0].with_name("ledger.sqlite")).events("ward")
    assert event.steps == 1


def test_their_charge_is_the_stated_epsilon_and_a_site_that_fails_is_named(tmp_path, model_of):
    files, spec = hospitals(tmp_path, model_of("bert")), spec_of(tmp_path, model_of("bert"), 0.3)

    def lose(request, reply):
        return None if (request.metadata.message_type, request.metadata.dst_node_id) == ("train", 2) else reply

    with jobs.federation(files) as grid:
        grid.tamper = lose
        found = collect(grid, spec, Records(), print)
    assert "Site 'north' is not counted" in found.notes[0]
    assert list(found.counts) == ["south", "east", TOTAL]
    assert epsilon_between(Ledger(files[1].with_name("ledger.sqlite")).events("ward")) == pytest.approx(
        (0.3, 0.3), abs=0.012
    )


def test_the_command_prints_counts_suggests_weights_and_draws_them(tmp_path, model_of, command):
    (tmp_path / "a.csv").write_text("text,label\n" + "the note,no\n" * 1900 + "the note,<b>\n" * 100)
    (tmp_path / "job.toml").write_text(
        f'model = "{model_of("bert")}"\nlabels = ["no", "<b>"]\n[sites.a]\ntrain = "a.csv"\n'
    )
    code, out, _ = command("stats", "job.toml", "--epsilon", "5")
    assert (code, "Each site spent epsilon 5" in out, "Suggested: training.class_weights" in out) == (0, True, True)
    stats = json.loads((tmp_path / "runs/job-stats/stats.json").read_text())
    assert stats["suggested"]["training.class_weights"] == {"<b>": pytest.approx(19**0.5, abs=0.3)}
    page = (tmp_path / "runs/job-stats/stats.html").read_text()
    assert (page.count("<img"), "<b>" in page) == (2, False)
    with pytest.raises(InputError, match="holds other statistics"):
        silotune.stats(tmp_path / "job.toml", out=tmp_path / "runs/job-stats")
