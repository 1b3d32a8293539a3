"""An accountant that shares no code with the product's: Opacus's PRV (Gopi et al., 2021)."""

import warnings

from opacus.accountants import PRVAccountant


def epsilon_between(events, delta=1e-5, error=0.005):
    """A lower and an upper bound."""
    accountant = PRVAccountant()
    accountant.history = [(event.noise_multiplier, event.sample_rate, event.steps) for event in events]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        upper = accountant.get_epsilon(delta, eps_error=error)
    return upper - 2 * error, upper
