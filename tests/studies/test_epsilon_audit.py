"""The one-run audit, on the real mechanism and on broken ones: epsilon 1, sample rate 0.2 and 100 steps."""

import pytest

from silotune.privacy import plan
from silotune.privacy.calibration import Demand, calibrate
from silotune.privacy.stream import SecureStream
from silotune.schema.audit import Audit, Auditing
from silotune.studies.audits.epsilon import audit_claim
from silotune.studies.audits.gate import judged
from silotune.studies.audits.subject import Claim


def audited(honest=1):
    (event,) = calibrate(1.0, 1e-5, (Demand("local", 0.2, 100, 1.0),)).planned.values()
    claim = Claim(1.0, 1e-5, (event.shared(honest, 1),))
    bound = audit_claim(claim, ["north"], 0.1, SecureStream(bytes(32)))
    print(f"{honest} honest: the lower bound is {bound.lower:.2f}")
    return bound, judged(Audit(settings=Auditing(), model="m", epsilon=[bound])).verdict


@pytest.mark.parametrize("honest", [1, 4])
def test_the_real_mechanism_stays_below_its_claim_and_the_control_does_not(honest):
    bound, verdict = audited(honest)
    assert bound.lower < 0.6 < 3 < bound.control
    assert verdict == "no thresholds"


@pytest.mark.parametrize("fault", ["no clipping", "a tenth of the noise", "no sampling"])
@pytest.mark.parametrize("honest", [1, 4])
def test_a_broken_mechanism_is_caught(monkeypatch, fault, honest):
    normal = SecureStream.normal
    if fault == "no clipping":
        monkeypatch.setattr(plan, "clipped_sum", lambda gradients, norm, weights: weights @ gradients)
    elif fault == "no sampling":
        monkeypatch.setattr(plan.Plan, "sample", lambda self, units: units)
    else:
        monkeypatch.setattr(SecureStream, "normal", lambda *arguments: normal(*arguments) / 10)
    bound, verdict = audited(honest)
    assert (bound.lower > 1, verdict) == (True, "failed")


@pytest.mark.parametrize("clips", [True, False])
def test_the_heads_own_clipping_is_audited(monkeypatch, clips):
    if not clips:
        monkeypatch.setattr(plan, "clipped_sum_of_products", lambda left, right, *_: (left.mT @ right).sum(0).double())
    (event,) = calibrate(1.0, 1e-5, (Demand("head", 1.0, 20, 1.0),)).planned.values()
    bound = audit_claim(Claim(1.0, 1e-5, (event.shared(2, 1),), staged=True), ["north"], 0.5, SecureStream(bytes(32)))
    assert (bound.lower < 1) == clips
