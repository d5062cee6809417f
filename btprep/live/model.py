"""What a `Trader` needs of an agent: a few facts, and a step function on NumPy arrays. Any runtime can supply them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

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
    """What one live step is given."""

    state: Array  # a packed `LiveState`
    time: Array  # the bar's start, in epoch seconds
    table: Array  # [I, F] as `SymbolLayout` has it
    in_hours: Array
    report: Array  # [3, B, A] a real account's units, equity and entry prices, or NaN


class LiveOutputs(NamedTuple):
    """What one live step gives."""

    state: Array
    targets: Array  # [V], NaN during the warm-up
    sound: Array  # if not, the new state is to be thrown away
    watched: Array  # [V, K] the features that are watched for drift, or NaN where the strategy had no say
    halts: Array  # whether any account is halted
    doubted: Array  # [I] the reason for which each bar of the table was taken as missing, or 0


class StepFunction(Protocol):
    """An agent's pure step on one set of symbols. Its state is a `LiveState`, packed into a vector."""

    layout: SymbolLayout
    initial_state: np.ndarray
    watched_names: Sequence[str]

    def __call__(self, inputs: LiveInputs) -> LiveOutputs:
        """Take in one time's bars, and decide. The outputs count only if they are `sound`."""

    def warm_up(self, state: np.ndarray, times: np.ndarray, tables: np.ndarray) -> tuple[np.ndarray, int]:
        """Take in up to `CHUNK` times' bars with no decisions, until one fails. Return the state and how many."""

    def fault(self, inputs: LiveInputs) -> str:
        """Say why these inputs are refused."""

    def pack(self, state: LiveState) -> np.ndarray: ...

    def unpack(self, state: np.ndarray) -> LiveState: ...

    def account(self, state: np.ndarray) -> tuple[LiveAccount, Doubts]:
        """Unpack only these parts, which is quicker."""

    def memory(self, state: LiveState) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return what the features and the strategy remember: arrays that another agent can use, and then the rest."""

    def with_memory(self, state: LiveState, shared: Mapping[str, np.ndarray], own: np.ndarray | None) -> LiveState:
        """Put a `memory` back, or only its first part. Raise a ValueError if `own` does not fit."""


class TradingModel(Protocol):
    """An agent as a trader sees it."""

    market: Market
    schema: DataSchema | None
    """The kind of bars that it was trained on. A rule may have met none."""
    identity: str
    """A digest of all that its decisions depend on."""
    requirements: Requirements

    def released(self) -> "TradingModel | None":
        """Return the same agent under the defaults of release 0.2.0, if it could have been made in that release."""

    def require_zone(self, zoned: bool) -> None:
        """Refuse times with no zone if a feature reads a local clock."""

    def step_for(self, traded: tuple[str, ...]) -> StepFunction:
        """Make a step function for one trader."""
