"""Fits the models that do not learn by acting: a rule's standardisers, a forecaster, and an ensemble's members."""

import sys
from collections.abc import Sequence

import keras
import numpy as np

from btprep._runtime.randomness import Purpose, rng_for
from btprep.data.instruments import Instruments, Universe, view_of
from btprep.data.schema import with_fingerprints
from btprep.errors import ConfigError, TrainingError
from btprep.learning.own_layers import check_reloads
from btprep.learning.preparation import AgentSpec
from btprep.learning.trainer import Callback, FitJob, Trainer
from btprep.learning.validation import history_for
from btprep.market import Market
from btprep.market.state import traded_symbols
from btprep.strategies.ensembles import Ensemble
from btprep.strategies.forecasters import Forecaster, ForecastFeatures
from btprep.strategies.model import StrategyModel
from btprep.strategies.own import Strategy
from btprep.strategies.rules import Rule


class ModelTrainer(Trainer):
    """The trainer of a rule, a forecaster or an ensemble. It has no rounds, and keeps nothing but the model."""

    def __init__(self, spec: AgentSpec) -> None:
        self._spec, self.curve = spec, []

    def prepare(self, job: FitJob) -> FitJob:
        return job

    def rounds(self, job: FitJob, steps: int | None) -> None:
        return None

    def run(self, job: FitJob, steps: int | None, callbacks: Sequence[Callback]) -> None:
        self._fit(self._spec.policy, job, steps)

    def _fit(self, model: StrategyModel, job: FitJob, steps: int | None) -> None:
        if isinstance(model, Rule | Strategy):
            self._fit_standardisers(model, job.bars)
        elif isinstance(model, Forecaster):
            self._fit_forecaster(model, job, steps)
        elif isinstance(model, Ensemble):
            self._fit_members(model, job, steps)
        elif steps != 0:
            raise ConfigError(
                f"The ensemble's {type(model).__name__} was saved without its learner, so it cannot train on. Train "
                "that member's own agent, and make the ensemble again."
            )

    def _fit_standardisers(self, rule: Rule | Strategy, bars: Instruments) -> None:
        """Fit a rule's standardisers. A rule with none does not count as trained on these bars."""
        if not rule.features.fitted:
            rule.features.adapt(_universe(self._spec.market, bars, rule.features.columns))
            rule.learnt_from = with_fingerprints(rule.learnt_from, bars.values())

    def _fit_members(self, ensemble: Ensemble, job: FitJob, steps: int | None) -> None:
        for model, agent in zip(ensemble.members, ensemble.agents, strict=True):
            if agent:
                validation = job.validation or None
                agent._state.fit(job.bars, steps, validation=validation, progress=job.progress, fold=job.fold)
            else:
                self._fit(model, job, steps)

    def _fit_forecaster(self, forecaster: Forecaster, job: FitJob, steps: int | None) -> None:
        """Train a forecaster with Keras. With held-out bars, keep the epoch with the lowest validation loss."""
        model, data, features = forecaster.model, forecaster.data, ForecastFeatures(forecaster)
        market, epochs = self._spec.market, forecaster.settings.epochs
        universe = _universe(market, job.bars, features.columns)
        features.require_several(len(universe.frames))
        check_reloads(forecaster)
        if steps == 0:
            return
        rng, batch_size = rng_for(self._spec.seed, Purpose.LEARNING), forecaster.settings.batch_size
        training = data.training(universe.frames, batch_size=batch_size, seed=int(rng.integers(2**31)))
        callbacks: list[keras.callbacks.Callback] = [_EpochMonitor(epochs, job.progress)]
        validation = None
        if job.validation:
            parts = job.validation, history_for(job.validation, job.bars)
            validation = data.testing(*(_universe(market, x, features.columns).frames for x in parts))
            callbacks.append(keras.callbacks.EarlyStopping(patience=epochs, restore_best_weights=True))
        if not model.compiled:
            model.compile("adam", "mse")
        forecaster.learnt_from = with_fingerprints(forecaster.learnt_from, job.validation.values())
        model.fit(training, validation_data=validation, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=0)
        if not forecaster.position.fitted:
            forecaster.position.adapt(features.with_forecasts(universe))


class _EpochMonitor(keras.callbacks.Callback):
    """Reports each epoch, and undoes an epoch whose loss is not finite."""

    def __init__(self, epochs: int, verbose: bool) -> None:
        super().__init__()
        self._epochs, self._verbose = epochs, verbose

    def on_epoch_begin(self, epoch: int, logs: dict[str, float]) -> None:
        self._before = self.model.get_weights()

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if not np.isfinite(logs["loss"]):
            self.model.set_weights(self._before)
            raise TrainingError(
                f"The loss stopped being finite in epoch {epoch + 1}. The model is as it was before that epoch. Lower "
                "the learning rate, and check that the features and the labels are near unit scale."
            )
        if self._verbose:
            metrics = "  ".join(f"{name} {x:.4g}" for name, x in logs.items())
            print(f"{epoch + 1}/{self._epochs} epochs  {metrics}", file=sys.stderr, flush=True)


def _universe(market: Market, bars: Instruments, columns: Sequence[str]) -> Universe:
    """Return each position's bars on its own times, so that no label is filled forward onto a missing bar."""
    symbols = traded_symbols(market, bars)[:: market.legs] if bars else []
    return Universe.of({symbol: view_of(symbol, bars, bars[symbol].index, columns) for symbol in symbols})
