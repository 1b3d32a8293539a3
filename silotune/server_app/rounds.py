"""The rounds of a run. Flower's own `Strategy.start` has no checkpoint, resume or early stop."""

import logging
import time
from dataclasses import replace

import numpy as np
from flwr.serverapp import Grid

from silotune.errors import RunError
from silotune.protocol.update import DIVERGED, any_diverged
from silotune.schema.metrics import Scores, signed
from silotune.schema.run import Progress, Round, SiteRound
from silotune.server_app.checkpoint import Checkpoint
from silotune.server_app.validation import Validator
from silotune.strategies import SiteFedAvg

log = logging.getLogger(__name__)


class Rounds:
    def __init__(self, grid: Grid, strategy: SiteFedAvg, validator: Validator | None) -> None:
        self._grid, self._strategy, self._validator = grid, strategy, validator

    def reason_to_stop(self, progress: Progress) -> str | None:
        """Why the run should end before its last round, if it should."""
        done = len(progress.history)
        if done >= self._strategy.spec.rounds:
            return None
        if reason := self._strategy.is_over():
            return reason
        patience = self._validator and self._validator.patience
        if patience and done - (progress.best_round or 0) >= patience:
            return f"the validation score has not improved for {patience} rounds"
        return None

    def play(self, checkpoint: Checkpoint) -> Checkpoint:
        """The next round."""
        strategy, progress = self._strategy, checkpoint.progress
        number, noise_factor, began = len(progress.history) + 1, strategy.noise_factor, time.monotonic()
        trained = strategy.train_round(self._grid, number, checkpoint.weights)
        weights, sites = trained.weights or checkpoint.weights, dict(trained.sites)
        if not all(np.isfinite(value).all() for value in weights.values()):
            raise RunError(f"After round {number} the weights are not finite. {DIVERGED}")
        if any_diverged(sites.values()):
            log.warning("If updates keep being dropped like that, lower `training.learning_rate`.")
        for name, scores in strategy.evaluate_round(self._grid, number, weights, final=False).items():
            used = account.budget_used if (account := strategy.accounts[name]) else None
            sites[name] = sites.get(name, SiteRound()).model_copy(update={"metrics": scores, "budget_used": used})
        validation = self._validator.score(weights) if self._validator else None
        best_round = progress.best_round
        if validation:
            strategy.observe(validation)
            if self._improves(validation, progress):
                best_round, checkpoint = number, replace(checkpoint, best=weights)

        result = Round(
            round=number,
            seconds=round(time.monotonic() - began, 3),
            server_seconds=round(trained.server_seconds, 4),
            noise_factor=noise_factor,
            validation=validation,
            sites=sites,
        )
        state, tensors = strategy.state()
        progress = Progress(
            initial=progress.initial, history=[*progress.history, result], best_round=best_round, strategy=state
        )
        return replace(checkpoint, weights=weights, server=dict(tensors), progress=progress)

    def _improves(self, validation: Scores, progress: Progress) -> bool:
        assert self._validator is not None
        metric = self._validator.metric
        best = getattr(progress.history[progress.best_round - 1].validation, metric) if progress.best_round else None
        now = getattr(validation, metric)
        return now is not None and (best is None or signed(now - best, metric) > 0)
