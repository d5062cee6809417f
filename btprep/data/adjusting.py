"""Adjusts prices for dividends, splits and the rolls of futures, and finds splits that nothing announces.

Adjusted bars have a `raw_close`, the traded price, and their last close equals it. Where the source announced events,
they also have `dividend` and `split`, which hold the events that were applied and 0 elsewhere.

The functions that take an array module `xp` judge one bar from the bar before it, so a live step can call them too.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from btprep.data.calendar import instants
from btprep.data.names import EVENTS, PRICES, announced_names, bookkeeping_role, standard_names
from btprep.errors import DataError, counted, warn

Arrays: TypeAlias = dict[str, np.ndarray]  # the columns of bars, which are quicker to work on than a DataFrame

SAYS_HOW = frozenset({"adj_close", "contract", *EVENTS})  # any of these columns says how to adjust
CRSP_RETURNS = frozenset({"ret", "retx"})  # and so do these together: the first is the total return
LARGEST_DIVIDEND = 0.2  # as a fraction of the price. A larger step in a vendor's factor must show in the prices.
VENDOR_ROUNDING = 1e-3  # of an adjusted close
DAILY_YIELD, STEADY_YIELD = 0.1, 0.3  # a year, the most that is really paid in equal sums: every day, and less often
USUAL_MOVES = 8  # a split of more than this many usual moves stands out from the prices' own changes

# The least ratio of prices that is taken for a split, by the evidence. The less there is, the larger it must be.
LEAST_SPLIT = {
    "history": 1.04,  # many prices are restated alike. A dividend's ratio is smaller.
    "units": 1.15,  # an account's units change by the inverse, as a partial fill may also make them
    "price": 1.45,  # one price alone, which may be a crash, or a bar that was still forming
}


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


def is_split(ratio: Any, evidence: str) -> Any:
    """Return whether a change in price by this ratio is large enough for a split, on a key of `LEAST_SPLIT`."""
    return (ratio > LEAST_SPLIT[evidence]) | (ratio < 1 / LEAST_SPLIT[evidence])


def likely_split(last_close: Any, price: Any) -> Any:
    """Return the split, as new units for an old one, that would explain a step from `last_close` to `price`, or 0.

    The step must be within 5% of a whole ratio such as 2:1 or 1:10, or within 1.5% of 3:2 or 2:3.
    """
    size = np.maximum(last_close / price, price / last_close)
    nearest, tolerance = np.where(size < 1.75, 1.5, np.round(size)), np.where(size < 1.75, 0.015, 0.05)
    split = np.where(price < last_close, nearest, 1 / nearest)
    return np.where(np.abs(np.log(size / nearest)) < tolerance, split, 0.0)


def likely_splits(bars: pd.DataFrame) -> pd.Series:
    """Return the likely splits that are left in one instrument's prices, by the time of the first bar after each."""
    rows, splits = find_splits(arrays_of(bars))
    return pd.Series(splits, bars.index[rows], name="split")


def find_splits(bars: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the ratios of `likely_splits`.

    A step is none if the price comes back by the next close, is not unusual, or is in an adjusted close as well.
    """
    opens, close = bars["open"], bars["close"]
    steps = opens[1:] / close[:-1]
    if not len(rows := np.flatnonzero(is_split(steps, "price")) + 1):
        return rows, np.zeros(0)
    splits, last = likely_split(close[rows - 1], opens[rows]), close[rows - 1]
    kept = shows_split(last, close[rows], splits) & shows_split(last, close[np.minimum(rows + 1, len(steps))], splits)
    kept &= ~shows_split(close[np.maximum(rows - 2, 0)], last, 1 / np.where(kept, splits, 1))  # the way back
    if len(close) > 5:
        kept &= np.abs(np.log(steps[rows - 1])) > USUAL_MOVES * usual_move(close)
    if "adj_close" in bars:
        kept &= ~shows_split(bars["adj_close"][rows - 1], bars["adj_close"][rows], splits)
    return rows[kept], splits[kept]


def usual_move(close: np.ndarray) -> float:
    """Return the median size of the log returns that are not zero, from a sample of them."""
    stride = len(close) // 100_000 + 1
    moves = np.abs(np.log(close[1::stride] / close[:-1:stride]))
    return float(np.median(moves[moves > 0])) if moves.any() else 0.0


def adjust(bars: pd.DataFrame) -> pd.DataFrame:
    """Return sorted bars adjusted as their columns say. Bars that have a `raw_close`, or do not say, are unchanged."""
    if bars.empty or not any(bookkeeping_role(name) or name in CRSP_RETURNS for name in bars.columns):
        return bars
    if (after := adjust_arrays(before := arrays_of(bars), instants(bars.index), warn)) is before:
        return bars
    adjusted = pd.DataFrame(after, bars.index)
    adjusted.attrs = bars.attrs
    return adjusted


def adjust_arrays(bars: Arrays, times: np.ndarray, warn: Callable[[str], None]) -> Arrays:
    """Adjust columns as `adjust` does a DataFrame. An adjusted close outranks columns of events.

    The value traded stays the same. A blank in an adjusted or a raw close takes the factor of the bar before, and a
    column of blanks says nothing.
    """
    opens, close = bars["open"], bars["close"]
    if "raw_close" in bars and (blank := np.isnan(bars["raw_close"])).any():
        bars = bars | {"raw_close": np.where(blank, close * _filled(bars["raw_close"] / close), bars["raw_close"])}
        if blank.all():
            del bars["raw_close"]
    if renamed := standard_names(bars):
        bars = {renamed.get(name, name): values for name, values in bars.items()}
    if "raw_close" in bars or (SAYS_HOW.isdisjoint(bars) and not bars.keys() >= CRSP_RETURNS):
        return bars
    factors, events, last = _filled(bars.get("adj_close", np.nan) / close), {}, np.r_[np.nan, close[:-1]]
    if np.isnan(factors[-1]) or not bars.keys().isdisjoint(EVENTS):
        dividend, split = (np.nan_to_num(bars.get(name, 0 * close)) for name in EVENTS)
        split, doubtful = _splits_in_prices(split, opens, close)
        if doubtful.any() and np.isnan(factors[-1]):
            warn(_doubt_of_splits(doubtful, times))
        rolled = np.abs(np.diff(_filled(bars.get("contract", 0 * close)), prepend=np.nan)) > 0
        prices = np.where((split > 0) & ~rolled, last / np.where(split > 0, split, 1), opens)  # which show each split
        ratios = restatement(np, last, prices, dividend, split, rolled)
        if bars.keys() >= CRSP_RETURNS:
            ratios = np.where(bars["ret"] > -1, close / last / np.maximum(1 + bars["ret"], 1e-12), ratios)
        _refuse_whole_price(ratios, times, dividend, last)
        _refuse_standing_dividend(times, dividend, last)
        if np.isnan(factors[-1]):
            factors = np.r_[np.cumprod(ratios[:0:-1])[::-1], 1]
        else:
            dividend[1:] *= factors[1:] != factors[:-1]
        if not bars.keys().isdisjoint(EVENTS):
            events = {"dividend": dividend, "split": np.where(split == 1, 0, split)}
    return bars | rescaled(bars, factors / factors[-1]) | events | {"raw_close": close}


def _splits_in_prices(split: np.ndarray, opens: np.ndarray, close: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the announced splits that the prices still have in them, and mark those left out on weak evidence.

    A day's move can hide a small split, or pass for one. So if the series' large splits all show, or none does, the
    small ones are taken to do the same.
    """
    announced = (split > 0) & (split != 1)
    announced[0] = False  # only history can show one on the first bar
    if not announced.any():
        return split, announced
    shown = shows_split(np.r_[np.nan, close[:-1]], opens, split)
    others = np.cumprod(np.where(announced, 1, close / np.r_[close[0], close[:-1]]))  # the closes without those bars
    small = announced & (np.abs(np.log(np.where(announced, split, 1))) < USUAL_MOVES * usual_move(others))
    if settled := len(verdicts := set(shown[announced & ~small])) == 1:
        shown[small] = verdicts.pop()
    return np.where(announced & ~shown, 0, split), small & ~shown & (not settled)


def _doubt_of_splits(doubtful: np.ndarray, times: np.ndarray) -> str:
    return (
        f"Left out {counted(doubtful.sum(), 'small split')} that the prices do not show, the first at "
        f"{pd.Timestamp(times[doubtful.argmax()]).isoformat()}. That is right if they are adjusted already. If they "
        "are as traded, the day's move hid it: give an adjusted close in a column adj_close."
    )


def leave_unadjusted(bars: Arrays) -> Arrays:
    """Return the bars with a `raw_close` that equals their close, so that nothing adjusts them later."""
    if "raw_close" in bars:
        return bars | {"raw_close": np.where(np.isnan(bars["raw_close"]), bars["close"], bars["raw_close"])}
    return dict(zip(announced_names(bars, False), bars.values(), strict=True)) | {"raw_close": bars["close"].copy()}


def arrays_of(bars: pd.DataFrame) -> Arrays:
    return {name: column.to_numpy() for name, column in bars.items()}


def as_traded(bars: pd.DataFrame) -> pd.DataFrame:
    """Undo `adjust`, to within rounding: return the traded prices and volumes, with no `raw_close`."""
    if "raw_close" not in bars:
        return bars
    traded = rescaled(bars, bars["raw_close"] / bars["close"]) | {"close": bars["raw_close"]}
    return bars.assign(**traded).drop(columns="raw_close")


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
        earlier = earlier.assign(**rescaled(earlier, scale))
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
    """Return the restatement between two bars that a column of adjusted prices implies."""
    return (before[column] / before["raw_close"]) / (after[column] / after["raw_close"])


def _traded_open(bar: pd.Series) -> float:
    return bar.get("open", bar["close"]) * bar["raw_close"] / bar["close"]


def _follows_adjusted_close(bars: pd.DataFrame) -> bool:
    """Return whether the bars were adjusted by their `adj_close`, which is then a fixed multiple of the close."""
    scale = (bars.get("adj_close", np.nan) / bars["close"]).to_numpy()
    return np.allclose(scale[~np.isnan(scale)], scale[-1], rtol=1e-9, atol=0) and not np.isnan(scale[[0, -1]]).any()


def _filled(values: np.ndarray) -> np.ndarray:
    """Fill each blank with the value before it, and those at the start with the first value."""
    return pd.Series(values).ffill().bfill().to_numpy() if 0 < np.isnan(values).sum() < len(values) else values


def rescaled(bars: Mapping[str, Any] | pd.DataFrame, factors: Any) -> dict[str, Any]:
    """Return the prices times the factors, and the volume divided by them."""
    prices = {name: bars[name] * factors for name in PRICES if name in bars}
    return prices | ({"volume": bars["volume"] / factors} if "volume" in bars else {})


def _refuse_whole_price(ratios: np.ndarray, times: np.ndarray, dividend: np.ndarray, last: np.ndarray) -> None:
    if (ratios <= 0).any():
        at = np.nanargmin(ratios)
        raise DataError(
            f"The bar at {pd.Timestamp(times[at]).isoformat()} has dividend {dividend[at]:g}, but the close before "
            f"it is only {last[at]:g}. A dividend is money for one unit, in the prices' currency. Mend it, or read the "
            "bars with adjusted=False (--no-adjusted)."
        )


def _refuse_standing_dividend(times: np.ndarray, dividend: np.ndarray, last: np.ndarray) -> None:
    """Refuse a dividend that stands nearly unchanged from bar to bar, if it adds up to more than anything pays."""
    rows = np.flatnonzero(np.abs(np.diff(dividend)) < 0.02 * dividend[1:]) + 1
    days = (times[rows] - times[rows - 1]) / np.timedelta64(1, "D")
    paid, most = np.sum(dividend[rows] / last[rows]), np.where(days < 6, DAILY_YIELD, STEADY_YIELD) @ days / 365
    if len(rows) >= 3 and paid > most:
        raise DataError(
            f"The dividend of {dividend[rows[0]]:g} at {pd.Timestamp(times[rows[0] - 1]).isoformat()} stands on the "
            f"next bar too, as on {len(rows):,} bars in all, which would pay {paid / days.sum() * 365:,.0%} a year. If "
            "it was carried forward or is a yearly rate, keep each payment on its ex-date's bar alone, or leave the "
            "column out with columns={'dividend': ''} (--columns dividend=)."
        )
