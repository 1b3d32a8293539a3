import math

import dp_accounting
import pytest

from silotune.errors import RefusalError
from silotune.privacy import exact
from silotune.privacy.accounting import Filter, Lifetime, lifetime_filter, merged, step_cost
from silotune.privacy.calibration import Demand, calibrate, within_lifetime
from silotune.privacy.statement import shown
from silotune.schema.messages import Event
from tests.privacy.independent import epsilon_between

DELTA = 1e-5
STAGES = (
    Demand("centre", 1.0, 1, 0.05),
    Demand("head", 1.0, 20, 0.35),
    Demand("adapters", 0.1, 20, 0.5),
    Demand("scores", 1.0, 4, 0.1),
)


def local(epsilon, rate, steps, floor=1.0, delta=DELTA):
    return calibrate(epsilon, delta, (Demand("local", rate, steps, 1.0),), floor)


def events_of(schedule):
    return list(schedule.planned.values())


def renyi_epsilon(order, events, delta=DELTA):
    accountant = dp_accounting.rdp.RdpAccountant([order])
    for event in events:
        gaussian = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(event.sample_rate, gaussian), event.steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("epsilon", [0.5, 3.0, 8.0])
@pytest.mark.parametrize("demands", [(0.004, 300), (0.05, 20), (0.2, 40), (1.0, 5), STAGES])
def test_another_accountant_confirms_the_budget_and_that_one_percent_less_noise_breaks_it(epsilon, demands):
    schedule = calibrate(epsilon, DELTA, STAGES) if demands is STAGES else local(epsilon, *demands)
    error = epsilon / 500
    assert epsilon_between(events_of(schedule), error=error)[0] <= epsilon
    assert epsilon_between([event.times(0.99) for event in events_of(schedule)], error=error)[0] > epsilon


@pytest.mark.parametrize(("honest", "epsilon"), [(2, 2.95), (4, 4.39), (9, 7.08)])
def test_the_epsilon_if_all_collude(honest, epsilon):
    (event,) = events_of(local(2.0, 1.0, 20))
    assert exact.epsilon_of([event.shared(honest, 1).if_all_collude], DELTA) == pytest.approx(epsilon, rel=0.005)


@pytest.mark.parametrize(("floor", "delta"), [(0.5, DELTA), (1.0, 1e-13)])
def test_subsampling_keeps_a_renyi_filter_under_feedback_or_a_tiny_delta(floor, delta):
    schedule = local(2.0, 0.2, 40, floor, delta)
    assert renyi_epsilon(schedule.order, events_of(schedule), delta) <= 2.0


def test_full_batch_feedback_is_exact_and_spends_the_same_total():
    schedule = local(2.0, 1.0, 20, floor=0.5)
    (planned,) = events_of(schedule)
    assert (schedule.order, planned) == (None, events_of(local(2.0, 1.0, 20))[0])
    taken = [("local", planned.model_copy(update={"steps": 8}))]
    assert [schedule.steps_left(taken, "local", planned.times(factor)) for factor in (1.0, 0.5, 2.0)] == [12, 3, 12]


def test_an_exact_schedule_admits_no_subsampled_release_with_less_noise():
    schedule = local(2.0, 0.2, 40)
    with pytest.raises(ValueError, match="less noise"):
        schedule.steps_left([], "local", schedule.planned["local"].times(0.99))


def test_a_repeated_centre_costs_the_head_and_no_stage_borrows_from_the_adapters():
    schedule = calibrate(2.0, DELTA, STAGES)
    centre, head = schedule.planned["centre"], schedule.planned["head"]
    assert [schedule.steps_left([("centre", centre)] * times, "head", head) for times in (1, 2, 8)] == [20, 17, 0]


def test_a_filter_admits_uneven_steps_up_to_its_budget_and_no_further():
    limit = Filter(2.0, DELTA, 9)
    events = [Event(sample_rate=0.1, noise_multiplier=3.0, steps=20)]
    left = limit.steps_left(events, 0.1, 1.8)
    for steps, fits in ((left, True), (left + 1, False)):
        more = Event(sample_rate=0.1, noise_multiplier=1.8, steps=steps)
        assert (renyi_epsilon(9, [*events, more]) <= 2.0) == fits


def test_the_lifetime_order_depends_on_the_lifetime_budget_alone():
    assert [lifetime_filter(epsilon, DELTA).order for epsilon in (3.0, 8.0)] == [8, 4]


def test_noise_satisfies_the_lifetime_filter_too():
    lifetime, alone = Lifetime(lifetime_filter(3.0, DELTA)), local(2.0, 0.01, 100)
    assert lifetime.used(events_of(alone)) > 1
    assert 0.99 < lifetime.used(events_of(within_lifetime(alone, lifetime, []))) <= 1
    assert within_lifetime(alone, Lifetime(lifetime_filter(math.inf, DELTA)), []) == alone


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_the_order_allows_for_the_lowest_noise_of_feedback(rate):
    lifetime = lifetime_filter(3.0, DELTA)
    schedule = within_lifetime(local(2.0, rate, 160, 0.5), Lifetime(lifetime), [], 0.5)
    noise = schedule.planned["local"].noise_multiplier
    for limit in (Filter(2.0, DELTA, schedule.order), lifetime):
        assert limit.steps_left([], rate, noise) >= 160
        assert limit.steps_left([], rate, noise / 2) >= 10


@pytest.mark.parametrize(("epsilon", "floor"), [(0.001, 0.5), (1e-6, 1.0)])
def test_an_epsilon_that_no_useful_noise_can_meet_is_refused(epsilon, floor):
    with pytest.raises(RefusalError, match="cannot be met"):
        local(epsilon, 0.2, 40, floor)


def test_a_nearly_spent_lifetime_refuses_rather_than_drowning_a_job_in_noise():
    lifetime = Lifetime(lifetime_filter(2.0, DELTA))
    first = within_lifetime(local(1.95, 0.2, 40), lifetime, [])
    with pytest.raises(RefusalError, match="lifetime budget is used"):
        within_lifetime(local(2.0, 0.2, 40), lifetime, events_of(first))


def test_an_epsilon_at_which_the_library_overflows_is_still_bounded():
    noises = (0.0800 + 0.0015 * step for step in range(8))
    found = [exact.epsilon_of([Event(sample_rate=0.5, noise_multiplier=z, steps=10)], DELTA) for z in noises]
    assert all(map(math.isfinite, found))
    assert min(found) < 700 < max(found)


def test_a_step_is_never_free():
    assert step_cost(1e-9, 1e4, 2) > 0


def test_merging_joins_only_equal_neighbours():
    high, low = (Event(sample_rate=0.1, noise_multiplier=noise, steps=2) for noise in (2.0, 1.0))
    found = merged([high, high, low, high, high.shared(4, 1)])
    assert [(e.noise_multiplier, e.steps) for e in found] == [(2, 4), (1, 2), (2, 2), (2, 2)]


def test_a_printed_bound_is_never_rounded_down():
    assert [shown(2.0), shown(1e-5), shown(math.fsum([0.1, 0.2]))] == ["2", "1e-05", "0.3"]
    assert float(shown(1.0000004)) >= 1.0000004
