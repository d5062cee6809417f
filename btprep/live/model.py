"""The interface between a `Trader` and a runtime: a few facts about an agent, and a step function on NumPy arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from btprep._runtime.packing import Packing
from btprep.data.schema import DataSchema
from btprep.errors import DataError
from btprep.live.state import Doubts, LiveAccount, LiveState
from btprep.live.symbols import Requirements, SymbolLayout
from btprep.market import Market
from btprep.market.state import Array

CHUNK = 4096  # the most bars of history in one call


class RefusedBar(DataError):
    """Raised for one unusable live bar. The trader's state is unchanged, so the next may well be taken."""


class LiveInputs(NamedTuple):
    """The arguments of one live step."""

    state: Array  # a packed `LiveState`
    time: Array  # the bar's start, in epoch seconds
    table: Array  # [I, F] as `SymbolLayout` has it
    in_hours: Array
    report: Array  # [3, B, A] a real account's units, equity and entry prices, or NaN. A graph also takes [0, B, A].
    history: Array = False  # the bars only warm up: they are believed, and nothing is decided


class LiveOutputs(NamedTuple):
    """The results of one live step."""

    state: Array
    targets: Array  # [V], NaN during the warm-up
    sound: Array  # if not, the new state is to be thrown away
    watched: Array  # [V, K] the features that are watched for drift, or NaN where the strategy had no say
    halts: Array  # whether any account is halted
    doubted: Array  # [I] the reason for which each bar of the table was taken as missing, or 0


class StateLayout:
    """Says where each part of a `LiveState` lies in the packed vector that a step takes and returns.

    The `shared` entries of the strategy's state can be handed to another agent. `private` has the indices of the rest
    of what the features and the strategy remember, in the order in which a state file holds them.
    """

    def __init__(self, initial: LiveState, shared: Sequence[str], private: np.ndarray) -> None:
        self.shared, self.private = tuple(shared), private
        self._whole, self._account = Packing(initial), Packing(initial[:2])
        self.initial: np.ndarray = self.pack(initial)
        self.places: LiveState = self._whole.places()

    def pack(self, state: LiveState) -> Array:
        return self._whole.pack(state)

    def unpack(self, packed: Array) -> LiveState:
        return self._whole.unpack(packed)

    def account(self, packed: np.ndarray) -> tuple[LiveAccount, Doubts]:
        """Unpack only the first two parts, which is quicker."""
        return self._account.unpack(packed)


class StepFunction(ABC):
    """An agent's step on one set of symbols, as a pure function that a runtime computes."""

    layout: SymbolLayout
    states: StateLayout
    watched_names: Sequence[str]

    @abstractmethod
    def __call__(self, inputs: LiveInputs) -> LiveOutputs:
        """Take in one time's bars, and decide. The outputs count only if they are `sound`."""

    @abstractmethod
    def fault(self, inputs: LiveInputs) -> str:
        """Say why these inputs are refused."""

    def warm_up(self, state: np.ndarray, times: np.ndarray, tables: np.ndarray) -> tuple[np.ndarray, int]:
        """Take in up to `CHUNK` times' bars as history, until one is refused. Return the state and their count."""
        for row, (time, table) in enumerate(zip(times, tables, strict=True)):
            outputs = self(LiveInputs(state, time, table, False, self.layout.no_report, history=True))
            if not outputs.sound:
                return state, row
            state = outputs.state
        return state, len(times)


class TradingModel(Protocol):
    """An agent as a trader sees it."""

    market: Market
    schema: DataSchema | None
    """The kind of bars that the agent was trained on. A rule may have met none."""
    identity: str
    """A digest of all that the agent's decisions depend on."""
    requirements: Requirements
    symbols: tuple[str, ...]
    """The symbols to trade, if the model can trade no others."""

    def released(self) -> "TradingModel | None":
        """Return the same agent under the defaults of release 0.2.0, if it could have been made in that release."""

    def step_for(self, traded: tuple[str, ...]) -> StepFunction:
        """Make a step function for one trader."""
