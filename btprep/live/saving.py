"""A trader's state as a file: plain arrays in NumPy's zip format, with a header in JSON.

The account's arrays have names, so that any agent can take them over. The rest is one vector, for the same agent alone.
"""

import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from btprep._runtime.files import DAMAGE, FileKind, replacing, require_whole, zip_with
from btprep._runtime.settings import Settings
from btprep.errors import RunError
from btprep.live.state import LiveAccount
from btprep.market import Market
from btprep.market.hours import DAY
from btprep.market.state import account_from_arrays, account_to_arrays

if TYPE_CHECKING:  # a state is read without TensorFlow
    from btprep.strategies.strategy import Strategy

FORMAT = 2
HEADER, PRIVATE, TIME, ACCOUNT, RECENT = "header", "mind", "time", "account.", "recent."
OF_ACCOUNT = "stake", "opened", "real", "close", "day"  # the other fields of a LiveAccount, in order
STATE = FileKind("a trader's state", zip_with(f"{HEADER}.npy", f"{PRIVATE}.npy"))
TRAINING_ONLY = {"reward", "drawdown_penalty", "episode_bars", "episodes", "max_gap"}


class Header(Settings):
    """What a state file says of itself, under these names. Format 1 lacks those that have a default."""

    agent: str
    """From `identity`."""
    traded: tuple[str, ...]
    """Empty until the trader has met some bars."""
    pair: bool
    actions: tuple[float, ...]
    """From `actions_of`."""
    zoned: bool | None
    names: tuple[str, ...]
    """The last line of column names that `btprep predict` read."""
    first_times: tuple[float, ...] = ()
    """From which a trader whose agent had met no bars learnt their size."""
    recent: tuple[str, ...] = ()
    """The symbol of each array of recent bars, in order."""
    drifting: tuple[tuple[int, int], ...] = ()
    """The position and the channel of each feature that has been said to be outside its range."""
    undelivered: tuple[str, ...] = ()
    """Answers that `btprep predict` has made, and may not have printed."""
    run: str = ""
    """The digest of the run with which `btprep predict` saved it."""


class SavedState(NamedTuple):
    """A `LiveState` in the parts that the file has. A trader that has met no bars has only a header."""

    header: Header
    live: LiveAccount | None = None
    transferable: Mapping[str, np.ndarray] = {}
    private: np.ndarray = np.zeros(0)
    recent: Sequence[np.ndarray] = ()  # as `RecentBars` holds them

    def recent_bars(self) -> dict[str, np.ndarray]:
        """By symbol. Where none were saved, as in format 1, the account's last close is all that is known."""
        rows = dict(zip(self.header.recent, self.recent, strict=True))
        if live := self.live:
            for symbol, close, day in zip(self.header.traded, live.close.flat, live.day.flat, strict=True):
                if day == live.time // DAY:
                    rows.setdefault(symbol, np.array([[live.time, np.nan, np.nan, np.nan, close, np.nan]]))
        return rows


def identity(strategy: "Strategy", market: Market) -> str:
    """A digest of what an agent's decisions depend on. States hold it, so it must not change between releases."""
    weights = [x for layer in strategy.layers for x in layer.get_weights()]
    digests = sorted(hashlib.sha256(np.asarray(x, "<f8").tobytes()).hexdigest() for x in weights)
    rules = market.model_dump(mode="json", exclude_defaults=True, exclude=TRAINING_ONLY)
    return hashlib.sha256(json.dumps([digests, strategy.design, rules], sort_keys=True).encode()).hexdigest()


def actions_of(market: Market) -> tuple[float, ...]:
    """Two markets that agree on this mean the same by an action."""
    return market.choices or 0, *market.positions


def write_state(path: Path, saved: SavedState, overwrite: bool = False) -> None:
    arrays = {HEADER: np.array(json.dumps({"format": FORMAT, **saved.header.model_dump()})), PRIVATE: saved.private}
    if saved.live:
        time, account, *others = saved.live
        arrays |= {TIME: time, **account_to_arrays(account, ACCOUNT), **dict(zip(OF_ACCOUNT, others, strict=True))}
    arrays |= {f"{RECENT}{at}": rows for at, rows in enumerate(saved.recent)}
    with replacing(path, STATE, overwrite=overwrite) as draft, draft.open("wb") as file:
        np.savez(file, **arrays, **saved.transferable)


def read_state(path: Path) -> SavedState:
    if not path.is_file():
        raise RunError(f"There is no state file {path}. For a new trader, leave the state out.")
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            require_whole(archive)
            fields = json.loads(file[HEADER].item())
            if fields.pop("format") > FORMAT:
                raise RunError(f"The state in {path} was written by a newer btprep. Upgrade to read it.")
            return _from_arrays(Header(**fields), dict(file))
    except DAMAGE as error:
        raise RunError(
            f"{path} is not a trader's state, or is damaged: {error}. Use an earlier copy, or start a new trader."
        ) from error


def _from_arrays(header: Header, arrays: dict[str, np.ndarray]) -> SavedState:
    if not header.traded:
        return SavedState(header)
    live = LiveAccount(arrays[TIME], account_from_arrays(arrays, ACCOUNT), *(arrays[name] for name in OF_ACCOUNT))
    known = HEADER, PRIVATE, TIME, *OF_ACCOUNT, "allow_pickle"  # NumPy before 2.2 stored that argument as an array
    transferable = {
        name: x for name, x in arrays.items() if name not in known and not name.startswith((ACCOUNT, RECENT))
    }
    recent = [arrays[f"{RECENT}{at}"] for at in range(len(header.recent))]
    return SavedState(header, live, transferable, arrays[PRIVATE], recent)
