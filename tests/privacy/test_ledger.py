import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from silotune.errors import InputError, RefusalError
from silotune.privacy.budget import Budget
from silotune.privacy.ledger import Ledger
from silotune.privacy.ledger_format import FORMAT
from silotune.schema.site import Site
from silotune.schema.spec import JobSpec

RUN, OTHER = "a" * 32, "b" * 32


def site(epsilon=3.0, delta=1e-5, unit="patient"):
    export = {"train": "x.csv", "population": "ward", "size": 100, "unit": None if unit == "row" else "id"}
    return Site.model_validate(
        {
            "name": "north",
            "policy": {"models": ["m"]},
            "populations": {"ward": {"epsilon": epsilon, "delta": delta, "unit": unit}},
            "datasets": {"default": export, "renamed": export | {"train": "y.csv"}},
        }
    )


def spec(epsilon=2.0, **changes):
    fields = {"model": "m", "labels": ["a", "b"], "rounds": 5, "site_rounds": 5, "noise_floor": 1.0}
    return JobSpec.model_validate(fields | {"budgets": {"north": epsilon}, "training": {"local_steps": 4}} | changes)


@pytest.fixture
def ledger(tmp_path):
    return Ledger.create(tmp_path / "a ledger?.sqlite")


def steps(plan):
    return plan.steps if plan else 0


def test_a_job_gets_its_planned_steps_across_restarts_and_no_more(ledger):
    taken = [steps(Budget(Ledger(ledger.path), site(), spec(), RUN).charge(number, 1.0)) for number in range(1, 8)]
    assert taken == [4, 4, 4, 4, 4, 0, 0]
    account = Budget(ledger, site(), spec(), RUN).account()
    assert (account.epsilon, [event.steps for event in account.events]) == (2.0, [20])
    assert 0.99 < account.budget_used <= 1


def test_the_plan_is_exactly_what_was_charged(ledger):
    plan = Budget(ledger, site(), spec(noise_floor=0.5), RUN).charge(1, 0.7)
    assert ledger.events("ward") == [plan.event]


def test_jobs_on_a_renamed_export_draw_on_the_same_lifetime(ledger):
    def spend(run, dataset):
        budget = Budget(ledger, site(), spec(1.7, dataset=dataset), run)
        return sum(steps(budget.charge(number, 1.0)) for number in range(1, 6))

    # The third job gets more noise than it would alone, and takes the last of the lifetime.
    assert [spend(RUN, "default"), spend(OTHER, "renamed"), spend("d" * 32, "default")] == [20, 20, 20]
    assert ledger.events("ward")[-1].noise_multiplier > ledger.events("ward")[0].noise_multiplier
    with pytest.raises(RefusalError, match="lifetime budget is used"):
        spend("c" * 32, "renamed")
    assert ledger.lifetime("ward", site().populations["ward"]).used(ledger.events("ward")) <= 1


def test_interleaved_jobs_cannot_pass_the_lifetime_together(ledger):
    budgets = [Budget(ledger, site(), spec(3.0), run) for run in (RUN, OTHER)]
    total = sum(steps(budget.charge(number, 1.0)) for number in range(1, 6) for budget in budgets)
    assert total == 20


def test_less_noise_buys_fewer_steps(ledger):
    budget = Budget(ledger, site(), spec(noise_floor=0.5), RUN)
    assert 0 < sum(steps(budget.charge(number, 0.5)) for number in range(1, 6)) <= 5
    assert budget.is_spent(0.5)
    assert budget.account().budget_used <= 1
    with pytest.raises(RefusalError, match="floor"):
        budget.charge(6, 0.49)


def test_a_run_cannot_change_its_budget_halfway(ledger):
    Budget(ledger, site(), spec(1.0), RUN).charge(1, 1.0)
    with pytest.raises(RefusalError, match="other settings"):
        Budget(ledger, site(), spec(2.0), RUN)


@pytest.mark.parametrize("change", [{"epsilon": 9.0}, {"delta": 1e-3}, {"unit": "row"}, {"unit": "admission"}])
def test_a_population_keeps_its_budget_and_kind_of_unit(ledger, change):
    Budget(ledger, site(), spec(), RUN).charge(1, 1.0)
    with pytest.raises(RefusalError, match="cannot change"):
        Budget(ledger, site(**change), spec(), OTHER)


def test_concurrent_processes_never_overspend(ledger):
    script = (
        "import sys; from pathlib import Path; from tests.privacy.test_ledger import *\n"
        "budget = Budget(Ledger(Path(sys.argv[1])), site(), spec(rounds=50, site_rounds=50), RUN)\n"
        "print('ready', flush=True); input()\n"
        "print(sum(steps(budget.charge(1, 1.0)) for _ in range(50)))"
    )
    command = [sys.executable, "-c", script, str(ledger.path)]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 2
    with ThreadPoolExecutor() as pool:
        taken = [int(output) for output, _ in pool.map(lambda worker: worker.communicate("\n", 120), workers)]
    assert sum(taken) == 200 == sum(event.steps for event in ledger.events("ward"))


@pytest.mark.parametrize("damage", ["missing", "empty", "garbage", "newer"])
def test_a_lost_or_damaged_ledger_stops_the_site_and_is_not_replaced(ledger, damage):
    if damage == "missing":
        ledger.path.unlink()
    elif damage == "newer":
        with closing(sqlite3.connect(ledger.path)) as db:
            db.execute(f"PRAGMA user_version = {FORMAT + 1}")
    else:
        ledger.path.write_bytes(b"" if damage == "empty" else b"not a database" * 100)
    with pytest.raises(InputError, match="Restore the file"):
        Budget(ledger, site(), spec(), RUN)
    assert ledger.path.exists() == (damage != "missing")


def test_creating_never_replaces_a_ledger(ledger):
    with pytest.raises(FileExistsError):
        Ledger.create(ledger.path)


def test_a_job_with_spare_budget_still_stops_at_its_planned_steps(ledger):
    # A low floor raises the planned noise, so the job's filter would admit more steps than the policy was shown.
    budget = Budget(ledger, site(), spec(noise_floor=0.1), RUN)
    assert sum(steps(budget.charge(1, 1.0)) for _ in range(9)) == 20
    assert budget.account().budget_used < 0.8
