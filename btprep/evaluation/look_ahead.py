"""Finds look-ahead that came in with the data: columns and targets that hold the future, and a filter in `tradable`.

btprep's own layers are causal, so what is made from prices alone needs no check. Anything else is judged by how well it
predicts later returns, beyond what earlier prices do. So a strong edge in the prices themselves is no leak.

`BarChecks` attaches the findings to a result, with a caveat for any split that the bars do not announce.
"""

from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from btprep.data.adjusting import likely_splits
from btprep.data.calendar import epoch_seconds
from btprep.data.instruments import Instruments, of_symbol, view_of
from btprep.data.names import PRICES, identifier
from btprep.errors import DataError, listed, quoted
from btprep.evaluation.record import BacktestRecord, deferred, targets_of
from btprep.evaluation.wording import time_format
from btprep.market import Market
from btprep.market.panels import Panel
from btprep.market.state import traded_symbols

TARGETS, TRADABLE = "targets", "tradable"  # what `Market.trusted` may name, besides columns
OWN_COLUMNS = *PRICES, "raw_close", "volume", "time"

# The highest plausible correlation of a real signal with the return, by horizon in bars. Few pass 0.1 over one
# bar, though they grow with the horizon. A leak of any length gives over 0.5 at one of these horizons.
MAX_CORRELATION = {1: 0.3, 4: 0.3, 16: 0.35, 64: 0.4, 256: 0.4, 1024: 0.4}
ERRORS_ABOVE_MAX, ERRORS_ABOVE_ZERO = 2, 5  # standard errors: enough that none of thousands of columns passes by luck
MIN_SAMPLES, MAX_SAMPLES = 15, 5000
MAX_TESTED_ALONE = 10  # with no more assets than this, each is also tested on its own
LAGS = 0.25, 0.5, 1, 2, 4, 16, 64  # in horizons: the earlier returns that may explain a later one


class Leak(NamedTuple):
    """Evidence that some values hold the future: their correlation with the return over the next `horizon` bars."""

    correlation: float
    horizon: int

    def __str__(self) -> str:
        span = "the next bar" if self.horizon == 1 else f"the next {self.horizon:,} bars"
        return f"a correlation of {self.correlation:+.2f} with the return over {span}, which is implausibly good"


class LeakDetector:
    """Tests values against the later returns of some assets.

    All arrays are [N], with the assets' bars end to end. A later return starts at the next open, as a fill does.
    """

    def __init__(self, frames: Sequence[pd.DataFrame]) -> None:
        self.frames, lengths = frames, np.array([len(x) for x in frames])
        self._log_open, self._log_close = (np.log(self.column(name)) for name in ("open", "close"))
        self._asset, self._longest = np.repeat(np.arange(len(frames)), lengths), lengths.max()
        self._stops = np.cumsum(lengths)
        self._starts = self._stops - lengths

    def column(self, name: str) -> np.ndarray:
        """Return a column of all the frames, with NaN for one that lacks it."""
        return np.concatenate([x[name].to_numpy(float) if name in x else np.full(len(x), np.nan) for x in self.frames])

    def in_column(self, name: str) -> Leak | None:
        """Test a column's values, their changes, and their ratio to the close, which exposes a future price."""
        values = self.column(name)
        known = np.isfinite(values)
        changes = np.full(len(values), np.nan)
        changes[known] = np.diff(values[known], prepend=np.nan)
        forms = [values, changes, *([values / np.exp(self._log_close)] if (values[known] > 0).all() else [])]
        return self._strongest(forms, self._samples(values, each_asset=len(self.frames) <= MAX_TESTED_ALONE))

    def in_targets(self, targets: np.ndarray) -> Leak | None:
        """Test the position that was chosen at each close."""
        return self._strongest([targets], self._samples(targets, each_asset=True))

    def _samples(self, values: np.ndarray, each_asset: bool) -> Iterator[np.ndarray]:
        """Yield the sets of rows to test: all that have a value, and for a slow column the rows where it changes.

        A daily close that is merged into hourly bars, or a monthly choice of assets, leaks most on its first bar.
        """
        known = np.flatnonzero(np.isfinite(values))
        changed = known[1:][np.diff(values[known]) != 0]
        for rows in [known, changed] if 3 * len(changed) < len(known) else [known]:
            alone = np.split(rows, np.searchsorted(rows, self._stops[:-1])) if each_asset else []
            for some in [rows, *alone] if len(alone) > 1 else [rows]:
                if len(some) > MAX_SAMPLES:  # at random, since an even step could land on the same hour of every day
                    some = some[np.sort(np.random.default_rng(0).integers(len(some), size=MAX_SAMPLES))]
                yield some

    def _strongest(self, forms: Sequence[np.ndarray], samples: Iterator[np.ndarray]) -> Leak | None:
        """Return the strongest leak in the first sample that has any."""
        for rows in samples:
            if leaks := [leak for x in forms for leak in self._leaks(x, rows[np.isfinite(x[rows])])]:
                return max(leaks, key=lambda leak: abs(leak.correlation))
        return None

    def _leaks(self, values: np.ndarray, rows: np.ndarray) -> Iterator[Leak]:
        """Yield a leak for each horizon at which the values predict better than luck or earlier prices allow."""
        if len(rows) < MIN_SAMPLES or not np.ptp(values[rows]):
            return
        ranks, bars_left = _ranks(values[rows]), self._stops[self._asset[rows]] - rows - 1
        for horizon, limit in MAX_CORRELATION.items():
            usable = bars_left >= horizon
            at, signal = rows[usable], ranks[usable]
            if min(len(at), self._longest // horizon) < MIN_SAMPLES:
                return
            later = _squashed(self._log_close[at + horizon] - self._log_open[at + 1])
            if abs(correlation := _correlation(signal, later)) <= limit:
                continue
            # Returns that overlap count once, and so do those of several assets at one time.
            independent = len(np.unique(self._time[at] // horizon))
            error = 1 / np.sqrt(max(independent - 3, 1))
            bound = np.tanh(max(np.arctanh(limit) + ERRORS_ABOVE_MAX * error, ERRORS_ABOVE_ZERO * error))
            if abs(correlation) > bound and abs(_correlation(self._unexplained(signal, at, horizon), later)) > limit:
                yield Leak(correlation, horizon)

    def _unexplained(self, signal: np.ndarray, rows: np.ndarray, horizon: int) -> np.ndarray:
        """Return the part of a signal that the assets' earlier prices, and the whole market's, do not explain."""
        lags, first = {1, 2, *(int(np.ceil(x * horizon)) for x in LAGS)}, self._starts[self._asset[rows]]
        level = pd.Series(self._log_close).groupby(self._asset).transform("mean").to_numpy()
        paths = [self._log_close - level, *([self._market] if len(self.frames) > 1 else [])]
        moves = [path[rows] - path[np.maximum(rows - lag, first)] for path in paths for lag in sorted(lags)]
        earlier = np.stack([np.ones(len(rows)), *map(_squashed, [*moves, *(path[rows] for path in paths)])], axis=1)
        left = signal - earlier @ np.linalg.lstsq(earlier, signal)[0]
        return left if left.std() > 1e-9 * signal.std() else np.zeros(len(rows))

    @cached_property
    def _time(self) -> np.ndarray:
        """The index of each row's time among the times of all the assets."""
        return np.unique(np.concatenate([epoch_seconds(x.index) for x in self.frames]), return_inverse=True)[1]

    @cached_property
    def _market(self) -> np.ndarray:
        """The log price of the equal-weighted market, at each row's time."""
        returns = np.diff(self._log_close, prepend=0)
        returns[self._starts[self._starts < self._stops]] = 0
        return np.cumsum(np.bincount(self._time, returns) / np.bincount(self._time))[self._time]


def _ranks(values: np.ndarray) -> np.ndarray:
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[place]


def _squashed(returns: np.ndarray) -> np.ndarray:
    """Centre some returns and bound their outliers, so that no crash decides a correlation."""
    centred = returns - returns.mean()
    size = np.abs(centred).mean()
    return np.tanh(centred / (3 * size)) if size > 1e-12 else np.zeros(len(returns))


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x - x.mean(), y - y.mean()
    return float(x @ y / (np.sqrt((x @ x) * (y @ y)) or 1))


def extra_columns(columns: Collection[str]) -> list[str]:
    """Pick the columns that are not a bar's own prices, volume or time, of the traded asset or of another."""
    return [name for name in dict.fromkeys(columns) if name.rpartition(".")[2] not in OWN_COLUMNS]


def is_trusted(market: Market, name: str) -> bool:
    """Return whether `Market.trusted` names a column, as the file or as the bars spell it."""
    return name in market.trusted or name in map(identifier, market.trusted)


def in_columns(market: Market, detector: LeakDetector, columns: Collection[str]) -> Iterator[str]:
    """Describe each of the columns that holds the future and is not trusted."""
    for name in extra_columns(columns):
        if not is_trusted(market, name) and (leak := detector.in_column(name)):
            yield (
                f"The column {quoted(name)} has {leak}: it may look ahead, as a label does, or a longer bar's close "
                f"that was merged into its shorter bars. Shift it or leave it out. {_how_to_overrule(name)}"
            )


def in_tradable(market: Market) -> Iterator[str]:
    """Describe `tradable` if it reads prices that come after the open at which it lets an order fill."""
    text = market.tradable
    if isinstance(text, str) and not is_trusted(market, TRADABLE) and _inspect_expression(text)[1]:
        yield (
            f"tradable is {quoted(text)}, which reads a bar's prices to decide whether an order fills at that same "
            f"bar's open. Put a filter on prices in the strategy. {_how_to_overrule(TRADABLE)}"
        )


@lru_cache(maxsize=64)  # hundreds of accounts may have the same market
def _inspect_expression(expression: str) -> tuple[list[str], bool]:
    """Return the columns that an expression reads, and whether any is a price that comes after its bar's open."""
    # Imported here, since it loads TensorFlow.
    from btprep.layers.expressions.syntax import Call, ColumnRef, Operation, Series, columns_in, parse

    def reads_later_prices(series: Series) -> bool:
        match series:
            case ColumnRef(name=name):
                return name.rpartition(".")[2] in ("high", "low", "close", "raw_close")
            case Call(function="lag"):
                return False
            case Operation(operands=[ColumnRef(name=one), ColumnRef(name=other)]) if {one, other} == {"high", "low"}:
                return False  # a bar with no range marks a halt
            case Call(inputs=parts) | Operation(operands=parts):
                return any(map(reads_later_prices, parts))
        return False

    parsed = parse(expression)
    return [column.name for column in columns_in(parsed)], reads_later_prices(parsed)


def _how_to_overrule(name: str) -> str:
    return f"If you know that nothing leaks, set trusted = [{quoted(name)}] in the market."


def refuse_leaking_columns(market: Market, bars: Instruments, columns: Collection[str]) -> None:
    """Raise a DataError that names any of these columns of the training bars that holds the future."""
    if not extra_columns(columns):
        return
    frames = [view_of(symbol, bars, bars[symbol].index, columns) for symbol in traded_symbols(market, bars)]
    if found := list(in_columns(market, LeakDetector(frames), columns)):
        raise DataError("\n".join(found))


Record = TypeVar("Record", bound=BacktestRecord)


class BarChecks:
    """Examines one account's bars, for a strategy that reads these `columns` of them."""

    def __init__(self, market: Market, panel: Panel, columns: Collection[str]) -> None:
        self._market, self._panel, self._columns = market, panel, columns

    def attach(self, result: Record, targets: np.ndarray | None = None, label: str = "") -> Record:
        """Return the result with its `look_ahead` and `caveats`.

        `targets` were made elsewhere, for each of the panel's frames in turn, and `label` follows "The targets".
        """
        leaks = (*self._leaks_in_bars, *self._leaks_in_targets(result, targets, label))
        return result._with(look_ahead=leaks, caveats=deferred(lambda: tuple(self._caveats(result))))

    @cached_property
    def _detector(self) -> LeakDetector:
        return LeakDetector(self._panel.frames)

    @cached_property
    def _leaks_in_bars(self) -> list[str]:
        """The leaks in `tradable`, and in the columns that the strategy, the universe or the market's rules read."""
        market = self._market
        read = [*self._columns, *(x.column for x in market.terms.values() if x.name == "universe" and x.column)]
        read += [name for text in market.expressions.values() for name in _inspect_expression(text)[0]]
        leaks = in_columns(market, self._detector, read) if extra_columns(read) else ()
        return [*in_tradable(market), *leaks]

    def _leaks_in_targets(self, result: BacktestRecord, targets: np.ndarray | None, label: str) -> Iterator[str]:
        """Test targets that were made elsewhere, or from extra columns, which may leak only once they are combined."""
        market, extra = self._market, extra_columns(self._columns)
        if market.pair or is_trusted(market, TARGETS):  # a spread has no return of its own to compare with
            return
        if targets is not None:
            label = label or ("" if market.one_account else of_symbol(*self._panel.instruments))
        elif extra and not (self._leaks_in_bars or result.trained_on or market.trusted):
            chosen = zip(targets_of(result).items(), self._panel.frames, strict=True)
            targets = np.concatenate([x.reindex(frame.index) for (_, x), frame in chosen])
            label = f", made from {listed(extra)},"
        if targets is not None and (leak := self._detector.in_targets(targets)):
            yield (
                f"The targets{label} have {leak}: they may look ahead, as a label that was not shifted does. Each must "
                f"use nothing later than its own bar's close. {_how_to_overrule(TARGETS)}"
            )

    @cached_property
    def _splits(self) -> list[tuple[int, str, pd.Timestamp, float]]:
        """The likely splits that no column announces: (asset index, symbol, first bar after the split, ratio)."""
        each = enumerate(self._panel.instruments.items())
        return [(n, symbol, at, ratio) for n, (symbol, bars) in each for at, ratio in likely_splits(bars).items()]

    def _caveats(self, result: BacktestRecord) -> Iterator[str]:
        """Yield a caveat for each likely split that a position was held through, and for checks that were waived."""
        times = result.frame.index
        for asset, symbol, time, ratio in self._splits:
            if (row := times.get_indexer([time])[0]) > 0 and result.exposures.iloc[row - 1, asset]:
                new, old = Fraction(ratio).limit_denominator(10_000).as_integer_ratio()
                yield (
                    f"A position was held through what looks like a {new}:{old} split"
                    f"{of_symbol(symbol)} at {time_format(times)(time)}, which counted as a real move. If it was a "
                    "split, give the bars an adjusted close or a column of splits."
                )
        if self._market.trusted:
            yield f"The market trusts {listed(list(self._market.trusted))} not to look ahead, so that was not checked."
