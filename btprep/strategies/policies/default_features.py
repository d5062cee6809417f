"""Expressions chosen from a policy's first bars: its default features, and the risk that `Direct` sizes by."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.calendar import bar_size
from btprep.data.instruments import Instruments, cross_asset_columns
from btprep.data.names import BOOKKEEPING, PRICES
from btprep.layers.base import TIME
from btprep.layers.expressions.syntax import column_expression
from btprep.market import Market
from btprep.market.state import traded_symbols

AVERAGES = 2, 4, 8, 16, 32, 64, 128, 256, 512  # periods, of which it takes those up to a tenth of the bars
SUMS = 3, 5, 8, 12, 17, 24, 34, 48, 68  # a move over so many bars; they lie close, since tails overlap little
CANDLES, OF_OTHERS, OF_COLUMNS = (1, 2, 3, 5, 8), (1, 3, 8, 24, 64), (8, 48)  # the periods for each kind of signal
SHORTEST_REACH = 32  # bars that the longest period may have, however few there are
MOST_OTHERS = 4  # other instruments whose moves it reads
LEADS = 3.5  # the t-statistic from which one traded instrument is taken to lead another
NOISY = 0.9  # a column with a lower autocorrelation is also averaged


class Signal(NamedTuple):
    """One thing that a policy can know of the market, as expressions of unit scale."""

    raw: list[str]  # for a network, which has its own window
    expanded: list[str]  # for a regression: over many horizons


def default_signals(market: Market, bars: Instruments) -> list[Signal]:
    """Return the moves of what the market trades, its candles, the clock, its other columns, and others' moves.

    A pair's moves are its spread's, and a neutral portfolio's are each asset's less the mean of all.
    """
    symbols = traded_symbols(market, bars)
    frames = [bars[symbol] for symbol in symbols[:: market.legs]]
    longest, usual = max(frames, key=len), _usual_period(market, bars)
    reach, move = max(len(longest) // 10, SHORTEST_REACH), _scaled(_returns(market, bars), usual)
    moves = [
        move,
        *(_average(move, period) for period in AVERAGES if period <= reach),
        *(_sum(move, period) for period in SUMS if period <= reach),
        f"(ema(abs({move}), {usual // 4}) - 0.75) * 4",
    ]
    signals = [Signal([move], moves)]
    if market.legs == 1 and _has_wicks(longest):
        wicks = "(candle().lower - candle().upper) * 2.5"
        hammers = "(clip(candle().lower, 0.5, 0.75) - clip(candle().upper, 0.5, 0.75)) * 12"  # long wicks alone
        sums = [*(_sum(wicks, period) for period in CANDLES[::2]), *(_sum(hammers, period) for period in CANDLES)]
        signals.append(Signal(["candle().body * 2", "candle().upper * 4 - 1", "candle().lower * 4 - 1"], sums))
    clocks = [f"{clock}().{part}" for clock in _clocks(longest) for part in ("sin", "cos")]
    no_signals = {*PRICES, *BOOKKEEPING, *market.columns, TIME}
    names = (name for name in frames[0] if name not in no_signals and all(name in frame for frame in frames))
    others = [_of_column(name, frames, usual, risk_expression(market, bars)) for name in names]
    others += _of_others(market, bars, usual)
    return [*signals, Signal(clocks, clocks), *(Signal(expanded[:1], expanded) for expanded in others)]


def default_features(market: Market, bars: Instruments) -> list[str]:
    """Return a `SparsePolicy`'s default features."""
    return [text for signal in default_signals(market, bars) for text in signal.expanded]


def risk_expression(market: Market, bars: Instruments) -> str:
    """Return an expression for the recent volatility of one position's return over a bar."""
    return f"_ema(({_returns(market, bars, '_')}) ** 2, {_usual_period(market, bars)}) ** 0.5"


def _usual_period(market: Market, bars: Instruments) -> int:
    """Return the bars over which volatility is measured."""
    return int(np.clip(max(len(bars[symbol]) for symbol in traded_symbols(market, bars)) // 50, 32, 128))


def _returns(market: Market, bars: Instruments, own: str = "") -> str:
    """Return a position's return as an expression. With `own` as "_", no user's layer can shadow its functions."""
    if market.pair and (other := _close_of(traded_symbols(market, bars)[1], bars)):
        ratio = f"({market.hedge_ratio})"
        return f"({own}diff(close) - {ratio} * {own}diff({other})) / (close + {own}abs({ratio} * {other}))"
    return f"{own}cs_demean({own}log_returns(close))" if market.neutral else f"{own}log_returns(close)"


def _scaled(returns: str, period: int) -> str:
    return f"clip(volscale({returns}, {period}), -5, 5)"


def _average(x: str, period: int) -> str:
    return f"ema({x}, {period}) * {period**0.5:.3g}"


def _sum(x: str, period: int) -> str:
    return f"sum({x}, {period}) / {period**0.5:.3g}" if period > 1 else x


def _has_wicks(bars: pd.DataFrame) -> bool:
    body = bars[["open", "close"]].to_numpy()
    return len(bars) > 0 and ((bars["high"] > body.max(axis=1)) | (bars["low"] < body.min(axis=1))).mean() > 0.5


def _clocks(bars: pd.DataFrame) -> list[str]:
    """Return the clocks that turn slowly enough for a bar to have a place on them, and often enough to learn from."""
    if len(bars) < 2:
        return []
    turns = {"time_of_day": pd.Timedelta(days=1), "time_of_week": pd.Timedelta(weeks=1)}
    span = bars.index[-1] - bars.index[0]
    return [name for name, turn in turns.items() if 2 * bar_size(bars) <= turn <= span / 20]


def _of_column(name: str, frames: Sequence[pd.DataFrame], period: int, risk: str) -> list[str]:
    """Return expressions of unit scale for a column, or none if it never changes.

    A column that keeps to one level, or that takes both signs as a carry does, is read as it stands. One that drifts,
    as a price does, or that has another level in each instrument, is measured against its own recent past.
    """
    known = [x for frame in frames if len(x := frame[name].dropna().to_numpy(float)) > period]
    if not any(map(np.ptp, known)):
        return []
    pooled, parts = np.concatenate(known), [part for x in known for part in np.array_split(x, 3)]
    spreads = [part.std() for part in parts]
    steady = np.std([part.mean() for part in parts]) < 0.5 * np.mean(spreads) and max(spreads) < 3 * min(spreads)
    signed = pooled.min() < 0 < pooled.max()
    column, filled = column_expression(name), "ffill({})" if any(frame[name].hasnans for frame in frames) else "{}"
    features = [] if steady else [f"clip(ewzscore({filled.format(column)}, {period}), -4, 4)"]
    if not (steady or signed):
        return features
    centre = float(np.mean(pooled)) if steady else 0.0
    scale = _typical_size(pooled - centre)
    centre = round(centre, 1 - int(np.floor(np.log10(scale))))
    centred = f"({column} {'-' if centre > 0 else '+'} {abs(centre)})" if centre else column
    level = filled.format(f"{centred} / {scale:.3g}")
    features.append(clipped := f"clip({level}, -4, 4)")
    if np.mean(np.concatenate([np.diff(x) for x in known]) ** 2) > 2 * (1 - NOISY) * pooled.var():
        for span in OF_COLUMNS:
            smoothed = pd.Series((pooled - centre) / scale).clip(-4, 4).ewm(span=span).mean()
            features.append(f"ema({clipped}, {span}) / {np.sqrt(np.mean(smoothed**2)):.3g}")
    if signed and not steady and len(known) > 1:  # like a yield, it may count in proportion to the instrument's risk
        risks = [np.log(frame["close"]).diff().std() for frame in frames if len(frame) > period]
        features.append(f"ema(clip({level} * {np.median(risks):.3g} / ({risk}), -4, 4), {OF_COLUMNS[-1]})")
    return features


def _typical_size(x: np.ndarray) -> float:
    """Return the root mean square, with the largest values capped so that a few outliers do not set it."""
    sizes = np.abs(x)
    return float(np.sqrt(np.mean(np.minimum(sizes, 4 * np.median(sizes[sizes > 0])) ** 2)))


def _of_others(market: Market, bars: Instruments, period: int) -> list[list[str]]:
    """Return the moves of the instruments that lead a traded one, each shown only to the instrument that it leads.

    A policy needs every instrument that it reads, wherever it trades. So these are screened here, and not left to the
    learner, and a large universe gets none.
    """
    traded = traded_symbols(market, bars)
    if market.legs > 1 or not 1 < len(bars) <= 1 + MOST_OTHERS:
        return []
    closes = pd.DataFrame({symbol: frame["close"] for symbol, frame in bars.items()}).sort_index().ffill()
    returns = np.log(closes).diff()
    moves = (returns / (returns**2).ewm(span=period).mean() ** 0.5).clip(-5, 5).fillna(0)
    features = []
    for follower, leader in ((a, b) for a in traded for b in bars if a != b):
        own, other = _close_of(follower, bars), _close_of(leader, bars)
        if other and (own or len(traded) == 1) and _leads(moves[leader], moves[follower], bars[follower], bars[leader]):
            only = f" * (close == {own})" if len(traded) > 1 else ""
            move = _scaled(f"log_returns({other})", period)
            features.append([f"{made(move, n)}{only}" for n in OF_OTHERS for made in (_sum, _average)[: 1 + (n > 1)]])
    return features


def _leads(leader: pd.Series, follower: pd.Series, *frames: pd.DataFrame) -> bool:
    """Tell whether the leader's moves foretell the follower's next one, beyond what they have in common."""
    if min(map(len, frames)) < SHORTEST_REACH or len(set(map(bar_size, frames))) > 1:
        return False
    apart = leader - follower * (leader @ follower) / (follower @ follower or 1)
    gains = (apart.rolling(period, min_periods=1).sum() * follower.shift(-1, fill_value=0) for period in OF_OTHERS)
    return any(abs(x.sum()) > LEADS * np.sqrt(x @ x) for x in gains)


def _close_of(symbol: str, bars: Instruments) -> str | None:
    """Return what an expression calls another instrument's close, if its symbol can be spelt."""
    names = (name for name, source in cross_asset_columns(bars).items() if source == (symbol, "close"))
    return next(map(column_expression, names), None)
