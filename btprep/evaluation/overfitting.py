"""Signs of overfitting: in-sample figures to set beside a test, and warnings about training."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from btprep.data.instruments import Bars, as_instruments, by_symbol
from btprep.data.schema import fraction_covered
from btprep.errors import BtprepWarning, DataError, warn
from btprep.evaluation.backtest import Backtester
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.result import Result
from btprep.evaluation.statistics import pooled_figures
from btprep.evaluation.wording import number, percent

MAX_BARS = 100_000  # only the last so many training bars are backtested, so a long history adds no long wait
MAX_PASSES = 200
ROUNDS_JUDGED = 5
MIN_TRADING, UNDECIDED_RATIO = 0.01, 10


def in_sample(backtester: Backtester, bars: Bars | None) -> dict[str, Result]:
    """Backtest the history, if the strategy trained on most of it and it outlasts the warm-up. Otherwise return {}."""
    strategy, training = backtester.strategy, {} if bars is None or not len(bars) else as_instruments(bars)
    long_enough = (x[["close"]] for x in training.values() if len(x) > strategy.warmup)
    if not any(fraction_covered(strategy.learnt_from, closes) > 0.5 for closes in long_enough):
        return {}

    def trade(cache: Any, panel: Any, rows: range) -> Result:
        return backtester.result("simulator", cache, panel, rows[-MAX_BARS:])

    with warnings.catch_warnings(), suppress(DataError):  # the long enough instruments may not be the traded ones
        warnings.simplefilter("ignore", BtprepWarning)
        return by_symbol(backtester.for_each_account(training, None, trade))
    return {}


def figures(results: Mapping[str, Result]) -> dict[str, float]:
    """Return the pooled figures, with the number of bars."""
    return {"bars": sum(len(x.frame) for x in results.values()), **pooled_figures(results)}


def side_by_side(training: Mapping[str, Result], test: Mapping[str, Result]) -> pd.DataFrame:
    """Return a table of text, with one column for the training bars and one for the test."""

    def column(found: dict[str, float]) -> dict[str, str]:
        counts = {name: f"{found[name]:,}" for name in ("bars", "trades")}
        returns = {"return": percent(found["total_return"]), "buy and hold": percent(found["buy_and_hold_return"])}
        return counts | returns | {"Sharpe ratio": number(found["sharpe"])}

    return pd.DataFrame({"training": column(figures(training)), "test": column(figures(test))})


def warn_of_many_passes(steps: int, bars: int) -> None:
    """Warn if training makes enough passes to memorise the data. `bars` counts the bars with a decision."""
    if steps > MAX_PASSES * bars:
        warn(
            f"{steps:,} steps are {steps // bars:,} passes over only {bars:,} bars, enough to learn them by heart. "
            "Trust only a test on other bars. Supply more bars, take fewer steps, or pass validation bars to stop at "
            "the best."
        )


def with_advice(result: Result, curve: Sequence[Mapping[str, float]]) -> Result:
    """Attach advice if the learning curve shows an undecided policy. Only a policy that samples actions can be one."""
    latest = curve[-ROUNDS_JUDGED:]
    if result.market.continuous or not latest or not all("entropy" in row and "traded" in row for row in latest):
        return result
    return result._with(advice=advice_if_undecided(result, float(np.mean([row["traded"] for row in latest]))))


def advice_if_undecided(result: BacktestRecord, traded_in_training: float) -> str | None:
    """Return advice if the policy trades far less with its likeliest actions than it did with sampled ones."""
    traded = result.trades.index.nunique() * result.market.decide_every / len(result.frame)
    if traded_in_training < MIN_TRADING or UNDECIDED_RATIO * traded > traded_in_training or result.halted_at:
        return None
    return (
        f"The policy is still undecided: it traded on {percent(traded_in_training, sign='')} of its last steps in "
        f"training, where actions are drawn by chance, and on {percent(traded, sign='')} here, where the likeliest is "
        "taken. Train it for longer or lower its entropy. If that changes nothing, it may have found no edge."
    )
