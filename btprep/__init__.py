"""Train and backtest trading agents on price bars, with the preprocessing inside the model.

Start from `read_bars`, `Market` and `Agent`. In the examples, `bp` is this package, `train` and `test` are the two
parts of some `bars`, `agent` is an `Agent`, and `result` is its backtest.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from btprep._runtime import xla as _xla
from btprep._runtime.import_hooks import when_imported as _when_imported
from btprep._version import __version__ as __version__
from btprep.envs import registration as _registration

# Read once, as TensorFlow loads. What the user has set stands.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # its banner ignores the log level, and XLA has no use for it
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or the first process takes all of a card's memory

_xla.configure()
_registration.register_with_gymnasium()
# Left to itself, tf2onnx would convert a user's model with btprep's layers into one that gives NaN.
_when_imported("tf2onnx.tfonnx", lambda _: importlib.import_module("btprep._runtime.onnx_operators"))

# Names load on first use, because TensorFlow takes seconds to import and much can be done without it.
_HOMES = {
    "agent": ["Agent", "load"],
    "data": ["read_bars", "split", "synthetic"],
    "errors": ["BtprepError", "BtprepWarning", "ConfigError", "DataError", "RunError", "TrainingError"],
    "evaluation": ["Audit", "Result", "Verdict"],
    "evaluation.explanation": ["Explanation"],
    "evaluation.signals": ["SignalAnalysis", "judge_signal"],
    "evaluation.targets": ["backtest"],
    "layers": ["compute_features"],
    "learning.algorithm": ["Algorithm", "Schedule"],
    "learning.auxiliary": ["Auxiliary"],
    "learning.direct.algorithm": ["Direct"],
    "learning.direct.held_out": ["HeldOut"],
    "learning.dqn": ["DQN"],
    "learning.forecasting": ["forecast"],
    "learning.ppo": ["PPO"],
    "learning.readout": ["Readout"],
    "learning.trainer": ["Progress"],
    "learning.vtrace": ["VTrace"],
    "learning.workers.pool": ["Workers"],
    "live.cerebro": ["AgentStrategy"],
    "live.onnx.model": ["load_trader"],
    "live.trader": ["Trader"],
    "market": ["Market", "Column", "Cost", "Impact", "Outcome", "Sizer"],
    "strategies.ensembles": ["Ensemble"],
    "strategies.forecasters": ["Forecaster"],
    "strategies.own": ["AccountView", "Strategy"],
    "strategies.rules": ["Rule"],
    "strategies.policies": [
        "AccountStream",
        "FeedForwardPolicy",
        "Policy",
        "RecurrentPolicy",
        "SparsePolicy",
        "Stream",
    ],
    "profiling": ["Profile"],
    "sweeps": ["sweep", "Folds"],
}
_MODULES = ["encoders", "layers", "replay", "testing", "timers"]
__all__ = sorted(name for names in _HOMES.values() for name in names)

if TYPE_CHECKING:
    from btprep.agent import Agent as Agent
    from btprep.agent import load as load
    from btprep.data import read_bars as read_bars
    from btprep.data import split as split
    from btprep.data import synthetic as synthetic
    from btprep.errors import *  # noqa: F403
    from btprep.evaluation import *  # noqa: F403
    from btprep.evaluation.explanation import Explanation as Explanation
    from btprep.evaluation.signals import SignalAnalysis as SignalAnalysis
    from btprep.evaluation.signals import judge_signal as judge_signal
    from btprep.evaluation.targets import backtest as backtest
    from btprep.layers import compute_features as compute_features
    from btprep.learning.algorithm import Algorithm as Algorithm
    from btprep.learning.algorithm import Schedule as Schedule
    from btprep.learning.auxiliary import Auxiliary as Auxiliary
    from btprep.learning.direct.algorithm import Direct as Direct
    from btprep.learning.direct.held_out import HeldOut as HeldOut
    from btprep.learning.dqn import DQN as DQN
    from btprep.learning.forecasting import forecast as forecast
    from btprep.learning.ppo import PPO as PPO
    from btprep.learning.readout import Readout as Readout
    from btprep.learning.trainer import Progress as Progress
    from btprep.learning.vtrace import VTrace as VTrace
    from btprep.learning.workers.pool import Workers as Workers
    from btprep.live.cerebro import AgentStrategy as AgentStrategy
    from btprep.live.onnx.model import load_trader as load_trader
    from btprep.live.trader import Trader as Trader
    from btprep.market import *  # noqa: F403
    from btprep.profiling import Profile as Profile
    from btprep.strategies.ensembles import Ensemble as Ensemble
    from btprep.strategies.forecasters import Forecaster as Forecaster
    from btprep.strategies.own import AccountView as AccountView
    from btprep.strategies.own import Strategy as Strategy
    from btprep.strategies.policies import *  # noqa: F403
    from btprep.strategies.rules import Rule as Rule
    from btprep.sweeps import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"btprep.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(__import__(f"btprep.{module}", fromlist=[name]), name)
    raise AttributeError(f"module 'btprep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
