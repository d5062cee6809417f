"""Saves a trader's state as a file: plain arrays in NumPy's zip format, with a header in JSON.

The account's arrays have names, so that any agent can take them over. The rest is one vector, for the same agent alone.
"""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from btprep._runtime.files import DAMAGE, FileKind, replacing, require_whole, zip_with
from btprep._runtime.settings import Settings
from btprep.data.calendar import DAY
from btprep.data.io.format import Format
from btprep.errors import RunError
from btprep.live.model import StepFunction
from btprep.live.state import (
    Adjustments,
    Doubts,
    LastReport,
    LiveAccount,
    LiveState,
    Orders,
    live_account,
    take_over_account,
)
from btprep.market import Market
from btprep.market.state import account_from_arrays, account_to_arrays

FORMAT = 3
HEADER, PRIVATE, TIME, ACCOUNT, RECENT = "header", "mind", "time", "account.", "recent."
OF_ACCOUNT = "stake", "opened", "real", "close"  # the fields of a LiveAccount that follow its account, in order
STATE = FileKind("a trader's state", zip_with(f"{HEADER}.npy", f"{PRIVATE}.npy"))
MEMORY, REMOVED, ADJUSTMENTS = "memory.", "removed", "adjustments."
ORDERS, REPORT, DOUBTS, HELD_BACK = "orders.", "report.", "doubts.", "held_back."


class Header(Settings):
    """The header of a state file, which holds these names. Format 1 lacks those that have a default."""

    agent: str
    """The digest of the agent, from `identity`."""
    traded: tuple[str, ...]
    """Empty until the trader has met some bars."""
    pair: bool
    actions: tuple[float, ...]
    """What an action means in its market, from `actions_of`."""
    zoned: bool | None
    formats: tuple[Format, ...] = ()
    """How `btprep predict` has read the feed. Formats 1 and 2 have only the `names` of its columns."""
    first_times: tuple[float, ...] = ()
    """The times from which the size of the bars was learnt, if the agent had met none."""
    recent: tuple[str, ...] = ()
    """The symbol of each array of recent bars, in order."""
    drifting: tuple[tuple[int, int], ...] = ()
    """The position and the channel of each feature that has been said to be outside its range."""
    undelivered: tuple[str, ...] = ()
    """Answers that `btprep predict` has made, and may not have printed."""
    added: tuple[str, ...] = ()
    """The symbols that joined while the trader ran."""
    run: str = ""
    """The digest of the run with which `btprep predict` saved it."""


@dataclass
class Notes:
    """What `btprep predict` keeps with a trader's state. The `Header` has each of them."""

    formats: tuple[Format, ...] = ()
    undelivered: tuple[str, ...] = ()
    run: str = ""


class StoredState(NamedTuple):
    """A `LiveState` in the parts that the file has."""

    live: LiveAccount
    doubts: Doubts | None  # formats 1 and 2 have none
    adjustments: Adjustments | None  # nor these
    shared: Mapping[str, np.ndarray]  # what another agent's strategy can take over
    own: np.ndarray | None  # the rest of what the features and the strategy remember, as one vector


class HeldBack(NamedTuple):
    """The last step, kept if it doubted a bar, so that it can be taken again."""

    before: Any  # the state: packed in a trader, and a `StoredState` in a file
    table: np.ndarray
    report: np.ndarray


class SavedState(NamedTuple):
    """What a state file holds. A trader that has met no bars has only a header."""

    header: Header
    state: StoredState | None = None
    recent: Sequence[np.ndarray] = ()  # as `RecentBars` holds them
    held_back: HeldBack | None = None

    def recent_bars(self) -> dict[str, np.ndarray]:
        """Return the recent bars by symbol. If none were saved, as in format 1, only the last close is known."""
        rows = dict(zip(self.header.recent, self.recent, strict=True))
        if live := self.state and self.state.live:
            for symbol, close, time in zip(self.header.traded, live.close.flat, live.memory[TIME].flat, strict=True):
                if time in (live.time, live.time // DAY * DAY):
                    rows.setdefault(symbol, np.array([[live.time, np.nan, np.nan, np.nan, close, np.nan]]))
        return rows


def actions_of(market: Market) -> tuple[float, ...]:
    """Describe what an action means in a market, so that a last action is handed only to one that agrees."""
    return market.choices or 0, *market.positions


def to_stored(step: StepFunction, packed: np.ndarray) -> StoredState:
    state = step.states.unpack(packed)
    shared = {name: state.strategy[name] for name in step.states.shared}
    return StoredState(state.live, state.doubts, state.adjustments, shared, packed[step.states.private])


def from_stored(step: StepFunction, market: Market, state: StoredState) -> np.ndarray:
    """Pack a stored state for this step function. Raise a ValueError if its `own` part is another agent's."""
    states, (live, doubts, adjustments, shared, own) = step.states, state
    fresh = states.unpack(states.initial)
    if own is not None and adjustments is None:
        # In formats 1 and 2, the latest bars are followed by each column's last value that was not blank.
        layout, size = step.layout, fresh.features.latest.size
        filled = own[1 + size : 1 + 2 * size].reshape(fresh.features.latest.shape)
        own, columns = np.delete(own, np.s_[1 + size : 1 + 2 * size]), dict(zip(layout.columns, filled.T, strict=True))
        terms = {name: market.terms[name].values((), columns, {})[layout.accounts] for name in layout.terms}
        live = live._replace(memory=live.memory | terms)
    live = take_over_account(market, live, fresh.live)
    strategy = fresh.strategy | {name: shared[name] for name in states.shared if name in shared}
    doubts, adjustments = doubts or fresh.doubts, adjustments or fresh.adjustments
    packed = states.pack(LiveState(live, doubts, adjustments, fresh.features, strategy))
    if own is not None:
        if own.shape != states.private.shape or packed.shape != states.initial.shape:
            raise ValueError("The state is of another size.")
        packed[states.private] = own
    return packed


def write_state(path: Path, saved: SavedState, overwrite: bool = False) -> None:
    header = json.dumps({"format": FORMAT, **saved.header.model_dump(mode="json")})
    arrays: dict[str, Any] = {HEADER: np.array(header), PRIVATE: np.zeros(0)}
    if saved.state:
        arrays |= _to_arrays(saved.state)
    if held := saved.held_back:
        arrays |= _prefixed(HELD_BACK, _to_arrays(held.before) | {"table": held.table, "figures": held.report})
    arrays |= {f"{RECENT}{at}": rows for at, rows in enumerate(saved.recent)}
    with replacing(path, STATE, overwrite=overwrite) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read_state(path: Path) -> SavedState:
    if not path.is_file():
        raise RunError(f"There is no state file {path}. For a new trader, leave the state out.")
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            require_whole(archive)
            fields = json.loads(file[HEADER].item())
            if fields.pop("format") > FORMAT:
                raise RunError(f"The state in {path} was written by a newer btprep. Upgrade to read it.")
            if names := fields.pop("names", ()):
                fields["formats"] = [Format(names=names)]
            return _saved_state(Header(**fields), dict(file))
    except DAMAGE as error:
        raise RunError(
            f"{path} is not a trader's state, or is damaged: {error}. Use an earlier copy, or start a new trader."
        ) from error


def _saved_state(header: Header, arrays: dict[str, np.ndarray]) -> SavedState:
    if not header.traded:
        return SavedState(header)
    recent = [arrays.pop(f"{RECENT}{at}") for at in range(len(header.recent))]
    held_back = None
    if held := _take(HELD_BACK, arrays):
        table, report = held.pop("table"), held.pop("figures")
        held_back = HeldBack(_from_arrays(held), table, report)
    return SavedState(header, _from_arrays(arrays), recent, held_back)


def _to_arrays(state: StoredState) -> dict[str, Any]:
    live, doubts, adjustments, shared, own = state
    arrays = {TIME: live.time, PRIVATE: own, **account_to_arrays(live.account, ACCOUNT), **shared}
    for prefix, part in {ORDERS: live.orders, REPORT: live.report, DOUBTS: doubts, ADJUSTMENTS: adjustments}.items():
        arrays |= _prefixed(prefix, part._asdict() if part else {})
    return arrays | _prefixed(MEMORY, live.memory) | {name: getattr(live, name) for name in (*OF_ACCOUNT, REMOVED)}


def _from_arrays(arrays: dict[str, np.ndarray]) -> StoredState:
    """Take out the arrays that any state has. An agent takes those of the rest that it knows by name."""
    memory, own = _take(MEMORY, arrays), arrays.pop(PRIVATE)
    if not memory:  # formats 1 and 2 have only the day of each asset's last bar
        memory = {TIME: np.where(arrays["day"] == 0, np.nan, arrays["day"] * DAY)}
    account, (stake, opened, real, close) = account_from_arrays(_take(ACCOUNT, arrays), ""), map(arrays.pop, OF_ACCOUNT)
    live = live_account(arrays.pop(TIME), account, stake, opened, real, close, memory)
    if not (orders := _take(ORDERS, arrays)):
        return StoredState(live, None, None, arrays, own)
    report = LastReport(**_take(REPORT, arrays))
    live = live._replace(orders=Orders(**orders), report=report, removed=arrays.pop(REMOVED))
    return StoredState(live, Doubts(**_take(DOUBTS, arrays)), Adjustments(**_take(ADJUSTMENTS, arrays)), arrays, own)


def _prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + name: x for name, x in arrays.items()}


def _take(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Remove the arrays whose names have this prefix, and return them without it."""
    return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}
