"""Adjusts live bars for dividends, splits and rolls, in whichever form the feed gives those.

A backtest restates the bars before an event. Live those have gone into the features already, so the bars after it are
scaled instead. Returns are the same either way, and the account trades at the real prices.
"""

from collections.abc import Mapping
from types import ModuleType

import numpy as np
import pandas as pd

from btprep.data.adjusting import LARGEST_DIVIDEND, rescaled, restatement, shows_split
from btprep.data.calendar import epoch_seconds
from btprep.data.names import bookkeeping_role
from btprep.live.state import Adjustments
from btprep.market.state import Array

ROUNDING = 1e-12  # a ratio this near to 1 is taken as 1


def adjust_bars(
    xp: ModuleType, before: Adjustments, last_close: Array, columns: Mapping[str, Array]
) -> tuple[dict[str, Array], Array, Adjustments]:
    """Put one time's bars on the scale of the features, whose `last_close` is given. Every array is [I].

    Return the columns, with a `raw_close`; the ratio that restates the last traded price; and what to remember.
    A `raw_close` or an adjusted close implies that ratio. Otherwise it follows from the events that the bar announces.
    """

    def known(values: Array, otherwise: Array) -> Array:
        return xp.where(xp.isnan(values), otherwise, values)

    def snapped(values: Array, to: Array) -> Array:
        return xp.where(abs(values / to - 1) > ROUNDING, values, to)

    close, contract, one = columns["close"], columns["contract"], xp.ones_like(columns["close"])
    traded, last_traded = known(columns["raw_close"], close), known(before.traded, last_close)
    basis, vendor = columns["raw_close"] / close, traded / columns["adj_close"]
    implied = xp.where(xp.isnan(basis), vendor / before.vendor, basis / before.basis)

    last, price = last_traded * before.pending, columns["open"] * known(basis, one)
    rolled = xp.isnan(implied) & (abs(contract - before.contract) > 0)
    announced = restatement(xp, last, price, columns["dividend"], columns["split"], rolled)
    # A large step that the traded prices do not show comes from a download that was adjusted anew.
    rest = implied / announced
    unshown = (abs(rest - 1) > LARGEST_DIVIDEND) & ~shows_split(last * announced, price, 1 / rest) & xp.isnan(contract)
    ratio = snapped(before.pending * xp.where((abs(implied - 1) > ROUNDING) & ~unshown, implied, announced), one)

    factor = snapped(known(basis, one) * last_close / (last_traded * ratio), before.factor)
    after = Adjustments(factor, traded, basis, vendor, known(contract, before.contract), pending=one)
    return {**columns, **rescaled(columns, factor), "raw_close": traded}, ratio, after


def rebase(before: Adjustments, at: int, bars: pd.DataFrame, last_time: float) -> Adjustments:
    """Prepare one instrument for more of these `bars`, which may have been adjusted apart from its earlier ones.

    If they hold its last bar, that shows their scale. If they follow a download that ended on the traded price,
    the two scales have nothing in common.
    """
    times, basis, vendor = epoch_seconds(bars.index), before.basis.copy(), before.vendor.copy()
    if last_time in times:
        bar = bars.iloc[np.searchsorted(times, last_time)]
        basis[at] = bar.get("raw_close", np.nan) / bar["close"]
        vendor[at] = bar.get("raw_close", bar["close"]) / bar.get("adj_close", np.nan)
    elif len(times) and times[0] > last_time:
        basis[at], vendor[at] = (np.nan if x[at] == 1 else x[at] for x in (basis, vendor))
    return before._replace(basis=basis, vendor=vendor)


def explained_ratio(change: float, last_close: float, later: pd.DataFrame) -> float:
    """Return the ratio by which a feed has restated its history, if the events of its `later` bars explain it, or 1.

    `change` is the ratio by which the `last_close` has come back.
    """
    events = {bookkeeping_role(str(name)): later[name] for name in later}
    splits, dividends = (pd.to_numeric(events.get(x, pd.Series()), errors="coerce") for x in ("split", "dividend"))
    of_splits = 1 / splits[splits > 0].prod()
    expected = of_splits * (1 - dividends[dividends > 0].sum() / (last_close * of_splits))
    if expected <= 0 or expected == 1 or abs(np.log(change / expected)) > min(abs(np.log(expected)) / 4, 0.02):
        return 1.0
    return float(of_splits if expected == of_splits else change)
