"""What a sweep's worker does: train one agent and backtest it, or only check that it can be built."""

import hashlib
import importlib
import pickle
import random
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from btprep.data.folds import Fold, Span
from btprep.data.instruments import Instruments, by_symbol
from btprep.data.schema import with_fingerprints
from btprep.data.splitting import split_off_validation
from btprep.errors import BtprepError, BtprepWarning, ConfigError
from btprep.evaluation import Result
from btprep.evaluation.statistics import pooled_figures
from btprep.market.upgrading import as_released, upgraded
from btprep.storage.folder import AGENT_FILE
from btprep.sweeps.folder import TrialFiles, TrialResult
from btprep.sweeps.plans import Setting

if TYPE_CHECKING:
    from btprep.agent import Agent


Results = dict[str, Result]  # as `by_symbol` gives them


class SharedInputs(NamedTuple):
    """The inputs common to all trials, sent to each worker once: the bars, and the pickled `AgentFactory`."""

    bars: Instruments
    factory: bytes  # unpacked for each trial, so that none sees the layers or values that another has changed
    as_released: bool = False  # the sweep was begun by 0.2.0, so each agent must have the defaults that it had there


class TrialSpec(NamedTuple):
    """The fold, seed and setting of one trial."""

    fold: Fold
    seed: int
    setting: Setting


class DryRunFailure(NamedTuple):
    """Why an agent could not be built. `mistake` is the error if it is one of btprep's own."""

    mistake: BtprepError | None
    traceback: str


def run_trial(
    shared: SharedInputs, task: TrialSpec, start: list[np.ndarray], keep_weights: bool, keep_agent: bool
) -> TrialFiles:
    """Train an agent from the weights `start`, if any, and backtest it.

    Each stage is recorded as it ends, so that not even an error in the test period can change what is chosen.
    """
    outcome, bars, fold = TrialResult(), shared.bars, task.fold
    record, saved = outcome.record, None
    try:
        agent = _train(shared, task, start)
        weights = agent.policy.get_weights()
        record.steps, record.weights = agent.steps, _digest(weights)
        outcome.weights = weights if keep_weights else []
        if fold.validation:
            record.validation = pooled_figures(_backtest(agent, bars, fold, fold.validation))
        results = _backtest(agent, bars, fold, fold.test)
        record.test, outcome.results = pooled_figures(results), results
        saved = _run_file(agent, bars, fold) if keep_agent else None
    except Exception as error:  # whatever the user's code raises
        record.error, record.traceback = error_line(error), traceback.format_exc()
    return TrialFiles(outcome.to_bytes(), saved)


def dry_run(shared: SharedInputs, task: TrialSpec) -> DryRunFailure | None:
    """Build and check a trial's agent without training it. Return what went wrong, if anything did."""
    try:
        agent, _, bars, _ = _prepare(shared, task)
        agent.fit(bars, 0, progress=False)
    except Exception as error:  # whatever the user's code raises
        return DryRunFailure(error if isinstance(error, BtprepError) else None, traceback.format_exc())
    return None


def capture_warnings(shared: SharedInputs, work: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """Return the result of `work` and btprep's warnings, so that the sweep can show each once to the user."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BtprepWarning)
        value = work(shared, *args)
    return value, [str(x.message) for x in caught if issubclass(x.category, BtprepWarning)]


def error_line(error: BaseException) -> str:
    """Format an error as one line of limited length."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:1000]}"


def _prepare(shared: SharedInputs, task: TrialSpec) -> tuple["Agent", int | None, Any, Any]:
    """Return a new agent, its steps, its training bars, and any bars held out to choose a checkpoint on."""
    importlib.import_module("btprep.agent")  # Keras unpickles a model only if its layers are registered already
    factory = pickle.loads(shared.factory)
    random.seed(task.seed)  # the process is the sweep's own, and the user's function may draw from either generator
    np.random.seed(task.seed)  # noqa: NPY002
    agent, config = factory.make(task.setting, task.seed), factory.configure(task.setting, task.seed)
    if agent.workers.tensorflow_threads not in (None, 1):
        raise ConfigError("A trial has one TensorFlow thread, on any machine. Leave tensorflow_threads out.")
    if shared.as_released:
        agent._state.default_to_ppo()
        agent._state.change_market(upgraded(as_released(agent.market)))
    agent._state.start_afresh()  # the user's function may hand over a model that was trained on the test bars
    return agent, config.steps, *split_off_validation(task.fold.train.cut(shared.bars), config.validation)


def _train(shared: SharedInputs, task: TrialSpec, start: list[np.ndarray]) -> "Agent":
    agent, steps, bars, held_out = _prepare(shared, task)
    if start:
        agent.fit(bars, 0, progress=False).policy.set_weights(start)
        agent.policy.learnt_from = with_fingerprints((), bars.values())  # the fold before had most of them
    return agent.fit(bars, steps, validation=held_out, progress=False)


def _backtest(agent: "Agent", bars: Instruments, fold: Fold, span: Span) -> Results:
    return by_symbol(agent.backtest(span.cut(bars), history=fold.history(bars, span)))


def _run_file(agent: "Agent", bars: Instruments, fold: Fold) -> bytes:
    """Return the agent's saved file. The validation bars count as trained on, since they may choose its setting."""
    if fold.validation:
        agent.policy.learnt_from = with_fingerprints(agent.policy.learnt_from, fold.validation.cut(bars).values())
    with tempfile.TemporaryDirectory() as folder:
        agent.save(folder)
        return Path(folder, AGENT_FILE).read_bytes()


def _digest(weights: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(np.asarray(weight).tobytes() for weight in weights)).hexdigest()[:16]
