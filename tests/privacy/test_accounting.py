import math

import dp_accounting
import pytest

from silotune.errors import RefusalError
from silotune.privacy.accounting import Filter, lifetime_filter, merged, step_cost
from silotune.privacy.calibration import calibrate
from silotune.privacy.statement import shown
from silotune.schema.messages import Event

DELTA = 1e-5
AMPLE = lifetime_filter(1000.0, DELTA)


def epsilon_by(accountant, events):
    for event in events:
        gaussian = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(event.sample_rate, gaussian), event.steps)
    return accountant.get_epsilon(DELTA)


@pytest.mark.parametrize("epsilon", [0.1, 0.5, 2.0, 8.0])
@pytest.mark.parametrize(("rate", "steps"), [(0.004, 300), (0.2, 40), (1.0, 5)])
def test_an_independent_accountant_confirms_the_calibration(epsilon, rate, steps):
    calibration = calibrate(epsilon, DELTA, rate, steps, 1.0, AMPLE, [])
    at_our_order = epsilon_by(dp_accounting.rdp.RdpAccountant([calibration.filter.order]), calibration.events)
    assert 0.97 * epsilon < at_our_order <= epsilon
    assert (
        epsilon_by(dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3), calibration.events) <= epsilon
    )


def test_a_filter_admits_uneven_steps_up_to_its_budget_and_no_further():
    limit = Filter(2.0, DELTA, 9)
    events = [Event(sample_rate=0.1, noise_multiplier=3.0, steps=20)]
    left = limit.steps_left(events, 0.1, 1.8)
    for steps, fits in ((left, True), (left + 1, False)):
        more = Event(sample_rate=0.1, noise_multiplier=1.8, steps=steps)
        assert (epsilon_by(dp_accounting.rdp.RdpAccountant([9]), [*events, more]) <= 2.0) == fits


def test_the_lifetime_order_depends_on_the_lifetime_budget_alone():
    assert [lifetime_filter(epsilon, DELTA).order for epsilon in (3.0, 8.0)] == [8, 4]


def test_noise_satisfies_the_lifetime_filter_too():
    lifetime = lifetime_filter(3.0, DELTA)
    alone = calibrate(2.0, DELTA, 0.01, 100, 1.0, AMPLE, [])
    both = calibrate(2.0, DELTA, 0.01, 100, 1.0, lifetime, [])
    assert lifetime.used(alone.events) > 1
    assert lifetime.used(both.events) <= 1
    assert both.filter.used(both.events) <= 1


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_the_order_allows_for_the_lowest_noise_of_feedback(rate):
    lifetime = lifetime_filter(3.0, DELTA)
    calibration = calibrate(2.0, DELTA, rate, 160, 0.5, lifetime, [])
    for limit in (calibration.filter, lifetime):
        assert limit.steps_left([], rate, calibration.noise_multiplier) >= 160
        assert limit.steps_left([], rate, calibration.noise_multiplier / 2) >= 10


def test_an_epsilon_that_no_noise_can_meet_is_refused():
    with pytest.raises(RefusalError, match="cannot be met"):
        calibrate(0.001, DELTA, 0.2, 40, 1.0, AMPLE, [])


def test_a_nearly_spent_lifetime_refuses_rather_than_drowning_a_job_in_noise():
    lifetime = lifetime_filter(2.0, DELTA)
    first = calibrate(1.95, DELTA, 0.2, 40, 1.0, lifetime, [])
    with pytest.raises(RefusalError, match="lifetime budget is used"):
        calibrate(2.0, DELTA, 0.2, 40, 1.0, lifetime, first.events)


def test_a_step_is_never_free():
    assert step_cost(1e-9, 1e4, 2) > 0


def test_merging_joins_only_equal_neighbours():
    high, low = (Event(sample_rate=0.1, noise_multiplier=noise, steps=2) for noise in (2.0, 1.0))
    assert [(e.noise_multiplier, e.steps) for e in merged([high, high, low, high])] == [(2, 4), (1, 2), (2, 2)]


def test_a_printed_bound_is_never_rounded_down():
    assert [shown(2.0), shown(1e-5), shown(math.fsum([0.1, 0.2]))] == ["2", "1e-05", "0.3"]
    assert float(shown(1.0000004)) >= 1.0000004
