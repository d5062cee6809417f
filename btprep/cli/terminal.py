"""Formats what the commands print. Results go to standard output, and everything else to standard error."""

import sys
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from btprep.evaluation import Result

MOST_ASSETS = 10  # the best and worst assets of a portfolio that are listed


def say(text: str) -> None:
    """Print a message on standard error."""
    print(text, file=sys.stderr, flush=True)


def summarise(
    found: "Result | dict[str, Result]", baselines: Mapping[str, Any] | None = None, benchmark: Any = None
) -> dict[str, Any]:
    """Summarise a backtest for JSON.

    Over several symbols, the counts are summed, the return is their mean, and the verdict is pooled.
    """
    from btprep.data.instruments import as_given, by_symbol
    from btprep.evaluation.baselines import compare_each
    from btprep.evaluation.result import summary_of
    from btprep.evaluation.verdict import judge

    compared = compare_each(found, baselines, benchmark)
    each = {symbol: summary_of(x, compared[symbol]) | {"advice": x.advice} for symbol, x in by_symbol(found).items()}
    if not isinstance(found, dict):
        return as_given(each)
    sums = {key: sum(summary[key] for summary in each.values()) for key in ("bars", "trades", "total_return")}
    verdict = judge(list(found.values())).summary()
    return sums | {"total_return": sums["total_return"] / len(each), "verdict": verdict, "symbols": each}


def describe(
    title: str, found: "Result | dict[str, Result]", baselines: Mapping[str, Any] | None = None, benchmark: Any = None
) -> str:
    """Format a backtest's figures as text, ending with the verdict."""
    from btprep.data.instruments import by_symbol
    from btprep.evaluation import wording
    from btprep.evaluation.baselines import compare_each
    from btprep.evaluation.result import overview, remarks
    from btprep.evaluation.tear_sheet import best_and_worst
    from btprep.evaluation.verdict import judge

    results, compared = by_symbol(found), compare_each(found, baselines, benchmark)
    heading = f"{title}: {wording.extent(results)}, net of costs"
    if isinstance(found, dict):
        table = overview(found, compared)
    else:
        (comparison,) = compared.values()
        table, heading = wording.in_words(comparison.statistics()), f"{heading}, trades: {len(found.trades):,}"
    unlike = [f"{symbol}: {x}" if symbol else x for symbol, each in compared.items() for x in each.remarks]
    tables = [table.to_string(col_space=10)]
    if not isinstance(found, dict) and found.market.one_account:
        assets = best_and_worst(found.by_asset, MOST_ASSETS).rename_axis(index=None, columns="profit by asset")
        tables.append(assets.map(wording.number).to_string(col_space=10))
    details = "\n".join([*tables, *unlike, *remarks(results)])
    return f"{heading}\n{textwrap.indent(details, '  ')}\n{judge(list(results.values()))}"
