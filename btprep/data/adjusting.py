"""Adjusts prices for dividends, splits and the rolls of futures, and finds splits that nothing announces.

Adjusted bars have a `raw_close`, the traded price, and their last close equals it. Where the source announced events,
they also have `dividend` and `split`, which hold the events that were applied and 0 elsewhere.

The functions that take an array module `xp` judge one bar from the bar before it, so a live step can call them too.
"""

from typing import Any

import numpy as np
import pandas as pd

from btprep.data.names import EVENTS, PRICES, standard_names
from btprep.errors import DataError

SAYS_HOW = frozenset({"adj_close", "contract", *EVENTS})  # any of these columns says how to adjust
LARGEST_DIVIDEND = 0.2  # as a fraction of the price. A larger step in a vendor's factor must show in the prices.
VENDOR_ROUNDING = 1e-3  # of an adjusted close
USUAL_MOVES = 8  # that the gap at a likely split exceeds


def restatement(xp: Any, last_close: Any, price: Any, dividend: Any, split: Any, rolled: Any = False) -> Any:
    """Return the ratio by which a bar's events restate all earlier prices: 1 / split - dividend / last_close.

    `last_close` and the bar's opening `price` are traded prices. A dividend is money for a unit after any split, and a
    split is new units for an old one; 0 or NaN is none. Where a future `rolled` to another contract, the ratio is
    price / last_close. It is 1 with no `last_close`, and not positive if the dividend takes the whole price.
    """
    one = xp.ones_like(price)
    units = xp.where(shows_split(last_close, price, split), split, one)
    ratio = one / units - xp.where(dividend > 0, dividend, 0 * one) / last_close
    return xp.where(last_close > 0, xp.where(rolled, price / last_close, ratio), one)


def shows_split(last_close: Any, price: Any, split: Any) -> Any:
    """Return whether `price` is nearer, by ratio, to last_close / split than to `last_close`."""
    return (split - 1) * ((price / last_close) ** 2 * split - 1) < 0


def likely_split(last_close: Any, price: Any) -> Any:
    """Return the split, as new units for an old one, that would explain a step from `last_close` to `price`, or 0.

    The step must be within 5% of a whole ratio such as 2:1 or 1:10, or within 1.5% of 3:2 or 2:3.
    """
    size = np.maximum(last_close / price, price / last_close)
    nearest, tolerance = np.where(size < 1.75, 1.5, np.round(size)), np.where(size < 1.75, 0.015, 0.05)
    split = np.where(price < last_close, nearest, 1 / nearest)
    return np.where(np.abs(np.log(size / nearest)) < tolerance, split, 0.0)


def likely_splits(bars: pd.DataFrame) -> pd.Series:
    """Return the likely splits that are left in one instrument's prices, by the time of the first bar after each.

    A step is none if the price comes back by the next close, is not unusual, or is in an adjusted close as well.
    """
    opens, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    steps = opens[1:] / close[:-1]
    rows = np.flatnonzero((steps > 1.4) | (steps < 1 / 1.4)) + 1
    splits, last = likely_split(close[rows - 1], opens[rows]), close[rows - 1]
    kept = shows_split(last, close[rows], splits) & shows_split(last, close[np.minimum(rows + 1, len(steps))], splits)
    kept &= ~shows_split(close[np.maximum(rows - 2, 0)], last, 1 / np.where(kept, splits, 1))  # the way back
    if len(rows) and len(close) > 5:
        kept &= np.abs(np.log(steps[rows - 1])) > USUAL_MOVES * usual_move(close)
    if "adj_close" in bars:
        adjusted = bars["adj_close"].to_numpy()
        kept &= ~shows_split(adjusted[rows - 1], adjusted[rows], splits)
    return pd.Series(splits[kept], bars.index[rows[kept]], name="split")


def usual_move(close: np.ndarray) -> float:
    """Return the median size of the log returns that are not zero, from a sample of them."""
    stride = len(close) // 100_000 + 1
    moves = np.abs(np.log(close[1::stride] / close[:-1:stride]))
    return float(np.median(moves[moves > 0])) if moves.any() else 0.0


def adjust(bars: pd.DataFrame) -> pd.DataFrame:
    """Return sorted bars adjusted as their columns say. Bars that have a `raw_close`, or do not say, are unchanged.

    An adjusted close outranks columns of events. The volume is scaled so that the value traded stays the same.
    A blank in either close takes the factor of the bar before, and a column of blanks says nothing.
    """
    if "raw_close" in bars and (blank := np.isnan(bars["raw_close"].to_numpy())).any():
        carried = bars["close"] * (bars["raw_close"] / bars["close"]).ffill().bfill()
        bars = bars.drop(columns="raw_close") if blank.all() else bars.fillna({"raw_close": carried})
    if renamed := standard_names(bars.columns):
        bars = bars.rename(columns=renamed)
    if "raw_close" in bars or bars.empty or SAYS_HOW.isdisjoint(bars.columns):
        return bars
    opens, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    last = np.r_[np.nan, close[:-1]]
    dividend, split = (np.nan_to_num(_column(bars, name)) for name in EVENTS)
    split[1:] *= shows_split(last, opens, split)[1:]  # only history can show one on the first bar
    vendor = pd.Series(_column(bars, "adj_close", np.nan) / close).ffill().bfill().to_numpy()
    if np.isnan(vendor[-1]):
        contract = pd.Series(_column(bars, "contract")).ffill()
        ratios = restatement(np, last, opens, dividend, split, contract.diff().abs().to_numpy() > 0)
        _refuse_whole_price(bars, ratios, last)
        factors = np.r_[np.cumprod(ratios[:0:-1])[::-1], 1]
    else:
        factors = vendor / vendor[-1]
        _refuse_whole_price(bars, restatement(np, last, opens, dividend, split), last)
        dividend[1:] *= factors[1:] != factors[:-1]
    events = {"dividend": dividend, "split": np.where(split == 1, 0, split)} if bars.columns.isin(EVENTS).any() else {}
    return _scaled(bars, factors).assign(**events, raw_close=close)


def leave_unadjusted(bars: pd.DataFrame) -> pd.DataFrame:
    """Return the bars with a `raw_close` that equals their close, so that nothing adjusts them later."""
    if "raw_close" in bars:
        return bars.fillna({"raw_close": bars["close"]})
    return bars.rename(columns={name: f"announced_{name}" for name in EVENTS}).assign(raw_close=bars["close"])


def as_traded(bars: pd.DataFrame) -> pd.DataFrame:
    """Undo `adjust`, to within rounding: return the traded prices and volumes, with no `raw_close`."""
    if "raw_close" not in bars:
        return bars
    return _scaled(bars, bars["raw_close"] / bars["close"]).assign(close=bars["raw_close"]).drop(columns="raw_close")


def on_one_scale(earlier: pd.DataFrame, later: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return two sorted parts of a series with the earlier restated, so that no false step lies between them.

    Parts that were adjusted together keep their prices. The parts may overlap.
    """
    if earlier.empty or later.empty or not ("raw_close" in earlier or "raw_close" in later):
        return earlier, later
    events = [name for name in EVENTS if name in earlier or name in later]
    earlier, later = (
        part.assign(**{name: part.get(name, 0.0) for name in events}, raw_close=part.get("raw_close", part["close"]))
        for part in (earlier, later)
    )
    vendor = all(map(_follows_adjusted_close, (earlier, later)))
    if earlier.index[-1] >= later.index[0]:
        time = later.index[later.index <= earlier.index[-1]][-1:]
        before, after, ratio = earlier.iloc[earlier.index.searchsorted(time[0])], later.loc[time[0]], 1.0
    else:
        before, after = earlier.iloc[-1], later.iloc[0]
        ratio = _ratio_at_seam(before, after, vendor)
        shown = shows_split(before["raw_close"], _traded_open(after), split := after.get("split", 0))
        if split > 0 and not shown and abs(ratio - 1) < LARGEST_DIVIDEND:
            later = later.assign(split=np.r_[0, later["split"].iloc[1:]])
    if abs((scale := ratio / _implied_ratio(before, after, "close")) - 1) > 1e-12:
        earlier = _scaled(earlier, scale)
    if vendor and abs((scale := ratio / _implied_ratio(before, after, "adj_close")) - 1) > 1e-12:
        earlier = earlier.assign(adj_close=earlier["adj_close"] * scale)
    return earlier, later


def _ratio_at_seam(before: pd.Series, after: pd.Series, vendor: bool) -> float:
    """Return the restatement between the last bar of one part and the first bar of the next.

    Parts of one adjusted series imply it, and so do adjusted closes of one download. If the implied ratio could not
    come from an event, then the parts were adjusted apart, and only what the later bar announces counts.
    """
    last, price, dividend = before["raw_close"], _traded_open(after), after.get("dividend", 0.0)
    rolled = abs(after.get("contract", np.nan) - before.get("contract", np.nan)) > 0
    announced = float(restatement(np, last, price, dividend, after.get("split", 0.0), rolled))
    implied = _implied_ratio(before, after, "adj_close" if vendor else "close")
    if "contract" in after and not vendor:
        return announced if before["close"] == last else implied
    if before["close"] != last and not (vendor or "dividend" in after):
        return implied
    rest, slack = implied / announced, max(1e-9, VENDOR_ROUNDING * vendor, dividend / price / 4)
    if 1 - LARGEST_DIVIDEND <= rest <= 1 + slack:
        return implied
    return implied if abs(rest - 1) > LARGEST_DIVIDEND and shows_split(last * announced, price, 1 / rest) else announced


def _implied_ratio(before: pd.Series, after: pd.Series, column: str) -> float:
    return (before[column] / before["raw_close"]) / (after[column] / after["raw_close"])


def _traded_open(bar: pd.Series) -> float:
    return bar.get("open", bar["close"]) * bar["raw_close"] / bar["close"]


def _follows_adjusted_close(bars: pd.DataFrame) -> bool:
    scale = _column(bars, "adj_close", np.nan) / bars["close"].to_numpy()
    return np.allclose(scale[~np.isnan(scale)], scale[-1], rtol=1e-9, atol=0) and not np.isnan(scale[[0, -1]]).any()


def _column(bars: pd.DataFrame, name: str, absent: float = 0.0) -> np.ndarray:
    return bars[name].to_numpy() if name in bars else np.full(len(bars), absent)


def _scaled(bars: pd.DataFrame, factors: Any) -> pd.DataFrame:
    prices = {name: bars[name] * factors for name in PRICES if name in bars}
    return bars.assign(**prices, **{name: bars[name] / factors for name in ("volume",) if name in bars})


def _refuse_whole_price(bars: pd.DataFrame, ratios: np.ndarray, last: np.ndarray) -> None:
    if (ratios <= 0).any():
        at = ratios.argmin()
        raise DataError(
            f"The bar at {bars.index[at].isoformat()} has dividend {bars['dividend'].iloc[at]:g}, but the close before "
            f"it is only {last[at]:g}. A dividend is money for one unit, in the prices' currency. Mend it, or read the "
            "bars with adjusted=False (--no-adjusted)."
        )
