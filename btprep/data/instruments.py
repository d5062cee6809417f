"""Sets several instruments side by side. None is trimmed to the others' dates, and no row sees a later bar.

Inside btprep every instrument has a symbol. `by_symbol` gives one to a lone DataFrame on its way in, and `as_given`
takes it off whatever comes out.
"""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from btprep.data.bars import as_bars
from btprep.data.calendar import bar_size, in_words
from btprep.data.names import PRICES, identifier
from btprep.errors import DataError

Instruments: TypeAlias = dict[str, pd.DataFrame]
Bars: TypeAlias = pd.DataFrame | Mapping[str, pd.DataFrame]

ONE_INSTRUMENT = ("",)  # the symbols of a lone DataFrame. Saved runs, states and sweeps hold this spelling.
FEWEST_TO_JUDGE = 10  # bars, to tell their size
SHORTEST_BAR = 0.9  # of the usual one: a day on which clocks change, or February
MERGED_AT_ONCE = 32


def as_instruments(bars: Any) -> Instruments:
    """Check one DataFrame or `{symbol: DataFrame}`, and return the bars by symbol."""
    if not isinstance(bars, Mapping):
        return by_symbol(as_bars(bars))
    if not bars:
        raise DataError("There are no bars: the dict of instruments is empty.")
    if not all(isinstance(name, str) and isinstance(x, pd.DataFrame) for name, x in bars.items()):
        raise DataError(f"Several instruments are a dict from symbols to DataFrames, but its keys are {list(bars)}.")
    instruments = {symbol: _checked(symbol, frame) for symbol, frame in bars.items()}
    if len({frame.index.tz is None for frame in instruments.values()}) > 1:
        raise DataError(
            "Some symbols' times have a zone and others have none. Read them with the option timezone, and daily "
            "bars beside shorter ones with utc_days too."
        )
    return instruments


def by_symbol(given: Any) -> dict[str, Any]:
    """Wrap a lone instrument's value as `{symbol: value}`. A dict is returned unchanged."""
    return given if isinstance(given, dict) else dict.fromkeys(ONE_INSTRUMENT, given)


def as_given(values: dict[str, Any]) -> Any:
    """Undo `by_symbol`: unwrap a lone instrument's value, and return any other dict unchanged."""
    return values[ONE_INSTRUMENT[0]] if is_lone(values) else values


def for_each(function: Callable[[Any], Any], given: Any) -> Any:
    """Apply `function` to a lone instrument's value, or to each value of `{symbol: value}`."""
    return as_given({symbol: function(x) for symbol, x in by_symbol(given).items()})


def is_lone(symbols: Collection[str]) -> bool:
    """Return whether these are the symbols of bars that came as one DataFrame."""
    return ONE_INSTRUMENT[0] in symbols


def of_symbol(symbol: str) -> str:
    """Return " of eth" for a message such as "The close of eth", or "" for a lone instrument."""
    return "" if is_lone([symbol]) else f" of {symbol}"


def _checked(symbol: str, frame: pd.DataFrame) -> pd.DataFrame:
    try:
        return as_bars(frame)
    except DataError as error:
        raise DataError(f"In {symbol}: {error}") from None


def count_bars(bars: Bars) -> int:
    return sum(map(len, bars.values())) if isinstance(bars, Mapping) else len(bars)


def all_times(frames: Iterable[pd.DataFrame]) -> pd.DatetimeIndex:
    """Return the sorted union of the frames' times."""
    first, *others = (frame.index for frame in frames)
    distinct = [index for index in others if not index.equals(first)]
    while distinct:  # some at a time, so that many long ones are never all copied at once
        first, distinct = first.append(distinct[:MERGED_AT_ONCE]).unique().sort_values(), distinct[MERGED_AT_ONCE:]
    return first


def cross_asset_columns(instruments: Instruments) -> dict[str, tuple[str, str]]:
    """Map each name such as `eth.close` to its symbol and column. A symbol is written as it is, or in lower case."""
    spellings = _spellings(tuple(instruments)).items()
    return {
        f"{name}.{column}": (symbol, column) for name, symbol in spellings for column in instruments[symbol].columns
    }


@functools.lru_cache(maxsize=8)
def _spellings(symbols: tuple[str, ...]) -> dict[str, str]:
    """Map each word that an expression may use for a symbol to that symbol."""
    return {name: symbol for spell in (identifier, str) for symbol in symbols if (name := spell(symbol)).isidentifier()}


def view_of(symbol: str, instruments: Instruments, times: pd.DatetimeIndex, columns: Collection[str]) -> pd.DataFrame:
    """Return an instrument's bars at `times`, with any of the others' `columns`, from when all of those have begun."""
    spellings = _spellings(tuple(instruments))
    named = {other: instruments[other] for name in columns if (other := spellings.get(name.partition(".")[0]))}
    sources = {name: source for name, source in cross_asset_columns(named).items() if name in columns}
    used = {other: instruments[other] for other in [symbol, *(other for other, _ in sources.values())]}
    require_one_bar_size(used)
    carried = {other: carry_forward(frame, times) for other, frame in used.items()}
    rows = min(map(len, carried.values()))
    view = carried[symbol].assign(**{name: carried[other][column] for name, (other, column) in sources.items()})
    return view.iloc[len(view) - rows :]


def carry_forward(bars: pd.DataFrame, times: pd.DatetimeIndex) -> pd.DataFrame:
    """Reindex the bars to `times`, from their first bar on. A missing bar is flat at the last close."""
    if bars.index.equals(times):
        return bars
    carried = bars.reindex(times[times >= bars.index[0]] if len(bars) else times[:0], method="ffill")
    missing = ~carried.index.isin(bars.index)
    flat = {name: np.where(missing, carried["close"], carried[name]) for name in PRICES}
    events = [name for name in ("volume", "dividend", "split") if name in carried]  # which do not happen again
    return carried.assign(**flat, **{name: np.where(missing, 0, carried[name]) for name in events})


class Alignment(NamedTuple):
    """Where the rows of several frames lie among all their times."""

    times: int
    places: dict[str, np.ndarray]  # [n] for each symbol: the number of each row's time
    present: dict[str, np.ndarray]  # [n] bool: the row is a member's own bar, and not carried forward


@dataclass(frozen=True, eq=False)
class Universe:
    """The instruments that features are computed for, which are also those that a cross-section compares."""

    frames: Instruments
    """The columns that each instrument's features read."""
    bars: Instruments
    """Each instrument's own bars."""
    members: Mapping[str, pd.Index] = field(default_factory=dict)
    """The times at which each instrument counts in a cross-section. One that is not named counts on all its bars."""

    @classmethod
    def of(cls, given: Any) -> "Universe":
        """Make a universe of a frame, a list of frames or `{symbol: frame}`, with no bar carried forward."""
        if isinstance(given, Universe):
            return given
        frames = {f"series {n}": x for n, x in enumerate(given)} if isinstance(given, list) else by_symbol(given)
        return cls(frames, frames)

    @classmethod
    def side_by_side(cls, bars: Instruments, columns: Collection[str]) -> "Universe":
        """Align the instruments as a portfolio does: on the times of all, with a missing bar flat at the last close."""
        require_comparable(bars)
        times = all_times(bars.values())
        return cls({symbol: view_of(symbol, bars, times, columns) for symbol in bars}, bars)

    def map(self, function: Callable[[str, pd.DataFrame], pd.DataFrame]) -> "Universe":
        """Return a copy with each frame changed by `function(symbol, frame)`."""
        return replace(self, frames={symbol: function(symbol, frame) for symbol, frame in self.frames.items()})

    def only(self, symbols: Iterable[str]) -> "Universe":
        return replace(self, frames={symbol: self.frames[symbol] for symbol in symbols})

    @functools.cached_property
    def alignment(self) -> Alignment:
        own = {symbol: self.bars[symbol] for symbol in self.frames}
        if all(isinstance(frame.index, pd.DatetimeIndex) for frame in own.values()):
            require_comparable(own)
        times = all_times(self.frames.values())
        places = {symbol: times.get_indexer(frame.index) for symbol, frame in self.frames.items()}
        counted = {x: own[x].index.intersection(self.members[x]) if x in self.members else own[x].index for x in own}
        return Alignment(len(times), places, {x: _among(self.frames[x].index, counted[x]) for x in own})


def _among(times: pd.Index, others: pd.Index) -> np.ndarray:
    return np.ones(len(times), bool) if times.equals(others) else times.isin(others)


def require_comparable(instruments: Instruments) -> None:
    """Refuse instruments whose bars of one time would not all close together."""
    require_one_bar_size(instruments)
    require_same_starts(instruments)


def require_one_bar_size(instruments: Instruments) -> None:
    """Refuse mixed bar sizes. A time is a bar's start, so a longer bar would show a shorter one a future close."""
    if len(instruments) < 2:
        return
    sizes = {bar_size(frame): symbol for symbol, frame in instruments.items() if len(frame) >= FEWEST_TO_JUDGE}
    if len(sizes) > 1:
        described = " and ".join(f"{symbol} has bars of {in_words(size)}" for size, symbol in sizes.items())
        raise DataError(f"{described}, so they cannot be set side by side. Resample them to the longer size.")


def require_same_starts(instruments: Instruments) -> None:
    """Refuse a bar that opens during another, as it would be set beside the other's close before that is known."""
    longest = max(instruments.values(), key=len)
    if len(instruments) < 2 or len(longest) < FEWEST_TO_JUDGE:
        return
    times = all_times(instruments.values())
    present = np.array([_among(times, frame.index) for frame in instruments.values()])
    early = times[1:] - times[:-1] < SHORTEST_BAR * bar_size(longest)
    if (overlapping := early & ~(present[:, 1:] & present[:, :-1]).any(axis=0)).any():
        row = overlapping.argmax()
        first, second = (list(instruments)[present[:, at].argmax()] for at in (row, row + 1))
        raise DataError(
            f"The bar of {second} at {times[row + 1].isoformat()} opens during that of {first} at "
            f"{times[row].isoformat()}, so they cannot be set side by side. Give bars of one period the same time, "
            "as frame.set_axis(frame.index.normalize()) does for daily bars."
        )


def fingerprint(bars: pd.DataFrame | Mapping[str, pd.DataFrame]) -> str:
    """Hash the times and prices. Saved runs hold the hash, so it must not change between releases."""
    if not isinstance(bars, Mapping):
        digest = hashlib.sha256(np.ascontiguousarray(bars.index.as_unit("us").asi8, "<i8").data)
        for name in PRICES:
            digest.update(np.ascontiguousarray(bars[name], "<f8").data)
        return digest.hexdigest()
    if tuple(bars) == ONE_INSTRUMENT:
        return fingerprint(*bars.values())
    return hashlib.sha256("".join(f"{symbol} {fingerprint(x)}" for symbol, x in bars.items()).encode()).hexdigest()
