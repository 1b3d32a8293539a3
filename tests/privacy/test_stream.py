import numpy as np
import pytest
import torch
from scipy import stats

from silotune.privacy.stream import SecureStream

KEY = bytes(range(32))


def test_noise_is_standard_normal(device):
    noise = SecureStream(KEY).normal(600_001, torch.device(device)).cpu()
    assert (noise.dtype, len(noise)) == (torch.float64, 600_001)
    assert stats.kstest(noise.numpy(), "norm").pvalue > 0.01
    assert noise.std().item() == pytest.approx(1, abs=0.004)
    assert stats.kurtosis(noise.numpy()) == pytest.approx(0, abs=0.03)
    assert (noise.abs() > 4).sum().item() == pytest.approx(2 * stats.norm.sf(4) * len(noise), abs=20)


def test_coordinates_and_calls_are_uncorrelated():
    stream = SecureStream(KEY)
    first, second = stream.normal(100_000).numpy(), stream.normal(100_000).numpy()
    # The two halves of a call come from the same radii and angles.
    series = np.stack([first[:50_000], first[50_000:], first[1:50_001], second[:50_000]])
    for values in (series, series**2):
        assert np.abs(np.corrcoef(values) - np.eye(4)).max() < 0.02


def test_uniform_values_cover_the_unit_interval():
    values = SecureStream(KEY).uniform(100_000)
    assert values.min() > 0
    assert values.max() <= 1
    assert stats.kstest(values.numpy(), "uniform").pvalue > 0.01


def test_no_seed_reaches_the_stream():
    def draw():
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        return SecureStream().normal(8)

    assert not torch.equal(draw(), draw())


def test_every_bit_of_the_key_matters():
    other = KEY[:-1] + bytes([KEY[-1] ^ 0x80])
    assert torch.equal(SecureStream(KEY).normal(8), SecureStream(KEY).normal(8))
    assert not torch.equal(SecureStream(KEY).normal(8), SecureStream(other).normal(8))
