"""One trial: what a worker does, and what it leaves, as a zip of JSON, Parquet and plain arrays that holds no code."""

import dataclasses
import hashlib
import io
import json
import pickle
import random
import traceback
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from btprep.data.instruments import NAMELESS, Instruments
from btprep.data.splitting import split_off_validation
from btprep.errors import BtprepError, BtprepWarning, ConfigError
from btprep.evaluation import Result
from btprep.evaluation.statistics import YEAR, performance
from btprep.market.settings import Market, market_from
from btprep.sweeps.folds import Fold, Span
from btprep.sweeps.grid import Setting

if TYPE_CHECKING:
    from btprep.agent import Agent

RECORD, LAYOUT, WEIGHTS = "trial.json", "results.json", "weights.npz"

Results = dict[str, Result]  # by symbol, or under NAMELESS if there is one account


@dataclass
class Record:
    """`validation` and `test` hold a backtest's figures, and `weights` is a digest of the trained ones."""

    steps: int = 0
    weights: str | None = None
    validation: dict[str, Any] | None = None
    test: dict[str, Any] | None = None
    error: str | None = None
    traceback: str | None = None


@dataclass
class Outcome:
    record: Record = field(default_factory=Record)
    results: Results = field(default_factory=dict)
    """Of the test period."""
    weights: list[np.ndarray] = field(default_factory=list)
    """Only if the next fold starts from them."""

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(RECORD, json.dumps(dataclasses.asdict(self.record), indent=2))
            names = [x.name for x in dataclasses.fields(Result)]
            layout = {
                symbol: {name: _store(getattr(result, name), f"{n}/{name}", archive) for name in names}
                for n, (symbol, result) in enumerate(self.results.items())
            }
            archive.writestr(LAYOUT, json.dumps(layout, indent=2))
            if self.weights:
                with archive.open(WEIGHTS, "w", force_zip64=True) as member:
                    np.savez(member, *self.weights)
        return buffer.getvalue()


def read_record(archive: zipfile.ZipFile) -> Record:
    return Record(**json.loads(archive.read(RECORD)))


def read_results(archive: zipfile.ZipFile) -> Results:
    return {
        symbol: Result(**{name: _restore(stored, archive) for name, stored in fields.items()})
        for symbol, fields in json.loads(archive.read(LAYOUT)).items()
    }


def read_weights(archive: zipfile.ZipFile) -> list[np.ndarray]:
    if WEIGHTS not in archive.namelist():
        return []
    with archive.open(WEIGHTS) as member:
        return list(np.load(member, allow_pickle=False).values())


def _store(value: Any, name: str, archive: zipfile.ZipFile) -> Any:
    """The value as JSON, which for a table names the member that holds it."""
    match value:
        case pd.DataFrame():
            archive.writestr(f"{name}.parquet", value.to_parquet(compression="zstd"))
            return {"table": f"{name}.parquet"}
        case pd.Timestamp():
            return {"time": value.isoformat()}
        case pd.DatetimeIndex():
            return {"times": _store(pd.DataFrame({"time": value}), name, archive)}
        case Market():
            return {"market": value.model_dump(mode="json")}
    return value


def _restore(stored: Any, archive: zipfile.ZipFile) -> Any:
    match stored:
        case {"table": member}:
            return pd.read_parquet(io.BytesIO(archive.read(member)))
        case {"time": text}:
            return pd.Timestamp(text)
        case {"times": table}:
            return pd.DatetimeIndex(_restore(table, archive)["time"])
        case {"market": table}:
            return market_from(table, code={})
    return stored


class Supplies(NamedTuple):
    """What all the trials share."""

    bars: Instruments
    recipe: bytes  # unpacked for each trial, so that none sees the layers or values that another has changed


class Task(NamedTuple):
    fold: Fold
    seed: int
    setting: Setting


class Fault(NamedTuple):
    mistake: BtprepError | None
    traceback: str


def with_warnings(supplies: Supplies, work: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """So that the sweep can give each of btprep's warnings once, where the user sees it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BtprepWarning)
        value = work(supplies, *args)
    return value, [str(x.message) for x in caught if issubclass(x.category, BtprepWarning)]


def rehearse(supplies: Supplies, task: Task) -> Fault | None:
    """All that comes before the first step."""
    try:
        agent, _, bars, _ = _prepare(supplies, task)
        agent.fit(bars, 0, progress=False)
    except Exception as error:  # whatever the user's code raises
        return Fault(error if isinstance(error, BtprepError) else None, traceback.format_exc())
    return None


def run_trial(supplies: Supplies, task: Task, start: list[np.ndarray], keep_weights: bool) -> bytes:
    """Each stage is recorded as it ends, so that not even an error in the test period can change what is chosen."""
    outcome, bars, fold = Outcome(), supplies.bars, task.fold
    record = outcome.record
    try:
        agent = _train(supplies, task, start)
        weights = agent.policy.get_weights()
        record.steps, record.weights = agent.steps, _digest(weights)
        outcome.weights = weights if keep_weights else []
        if fold.validation:
            record.validation = figures(_backtest(agent, bars, fold, fold.validation))
        results = _backtest(agent, bars, fold, fold.test)
        record.test, outcome.results = figures(results), results
    except Exception as error:  # whatever the user's code raises
        record.error, record.traceback = in_a_line(error), traceback.format_exc()
    return outcome.to_bytes()


def figures(results: Results) -> dict[str, Any]:
    """Means over the symbols, and the sum of their trades. An account that never changes has a Sharpe ratio of 0."""
    each = results.values()
    years = [(x.frame.index[-1] - x.frame.index[0]) / YEAR or np.nan for x in each]
    sharpes = [performance(x.frame["equity"].to_numpy(), span)["sharpe"] for x, span in zip(each, years, strict=True)]
    return {
        "total_return": float(np.mean([x.total_return for x in each])),
        "buy_and_hold_return": float(np.mean([x.buy_and_hold_return for x in each])),
        "sharpe": float(np.nan_to_num(sharpes).mean()),
        "trades": sum(len(x.trades) for x in each),
    }


def in_a_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:1000]}"


def _prepare(supplies: Supplies, task: Task) -> tuple["Agent", int, Any, Any]:
    """A new agent, its steps, its training bars, and those of them on which its config has a checkpoint chosen."""
    recipe = pickle.loads(supplies.recipe)
    random.seed(task.seed)  # the process is the sweep's own, and the user's function may draw from either generator
    np.random.seed(task.seed)  # noqa: NPY002
    agent, config = recipe.make(task.setting, task.seed), recipe.configure(task.setting, task.seed)
    if agent.workers.tensorflow_threads not in (None, 1):
        raise ConfigError("A trial has one TensorFlow thread, on any machine. Leave tensorflow_threads out.")
    return agent, config.steps, *split_off_validation(task.fold.train.cut(supplies.bars), config.validation)


def _train(supplies: Supplies, task: Task, start: list[np.ndarray]) -> "Agent":
    agent, steps, bars, held_out = _prepare(supplies, task)
    if start:
        agent.fit(bars, 0, progress=False).policy.set_weights(start)
    return agent.fit(bars, steps, validation=held_out, progress=False)


def _backtest(agent: "Agent", bars: Instruments, fold: Fold, span: Span) -> Results:
    results = agent.backtest(span.cut(bars), history=fold.history(bars, span))
    return results if isinstance(results, dict) else {NAMELESS: results}


def _digest(weights: list[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(np.asarray(weight).tobytes() for weight in weights)).hexdigest()[:16]
