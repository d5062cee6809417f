"""A sweep's tables as people read them, in the terminal and in the report alike."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd

from btprep.data.report import counted
from btprep.evaluation.wording import number, percent, time_format

if TYPE_CHECKING:
    from btprep.sweeps.result import Sweep

COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "test_from": ("test from", str),
    "test_to": ("to", str),
    "validation_sharpe": ("validation Sharpe", number),
    "test_sharpe": ("test Sharpe", number),
    "test_return": ("test return", percent),
    "total_return": ("return", percent),
    "buy_and_hold_return": ("buy and hold", percent),
    "sharpe": ("Sharpe", number),
    "trades": ("trades", "{:,}".format),
    "folds_chosen": ("folds chosen", str),
}


def for_people(table: pd.DataFrame, sweep: "Sweep") -> pd.DataFrame:
    """As text, without the columns that mean nothing when there was one setting."""
    if len(sweep.settings) == 1:
        table = table.drop(columns=["setting", "validation_sharpe"], errors="ignore")
    if "test_from" in table:
        ends = table[["test_from", "test_to"]]
        table = table.assign(**ends.map(time_format(*(pd.DatetimeIndex(ends[name]) for name in ends))))
    texts = {name: values.map(COLUMNS.get(name, (name, str))[1]) for name, values in table.items()}
    return pd.DataFrame(texts).rename(columns={name: label for name, (label, _) in COLUMNS.items()})


def size_of(sweep: "Sweep") -> str:
    folds, seeds, settings = (sweep.trials[name].nunique() for name in ("fold", "seed", "setting"))
    parts = f"{counted(folds, 'fold')}, {counted(seeds, 'seed')} and {counted(settings, 'setting')}"
    return f"{counted(folds * seeds * settings, 'trial')}: {parts}"


def spread_of(sweep: "Sweep") -> str:
    returns = sweep.seeds["total_return"]
    if len(returns) == 1:
        return "One seed shows nothing of how much the result depends on it."
    return (
        f"Across {len(returns):,} seeds the return runs from {percent(returns.min())} to {percent(returns.max())}, "
        f"with a standard deviation of {percent(returns.std(), sign='')}."
    )


def in_text(sweep: "Sweep") -> str:
    if not sweep.verdict:
        return f"{size_of(sweep)}. No chosen trial finished, so there is nothing to judge."
    folds, seeds = (for_people(x, sweep).reset_index().to_string(index=False) for x in (sweep.folds, sweep.seeds))
    return "\n\n".join([size_of(sweep), folds, seeds, f"{spread_of(sweep)}\n{sweep.verdict}"])
