"""What the commands print. Results go to standard output, and everything else to standard error."""

import sys
import textwrap
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from btprep.evaluation import Result


def say(text: str) -> None:
    """Print a message on standard error."""
    print(text, file=sys.stderr, flush=True)


def summarise(found: "Result | dict[str, Result]") -> dict[str, Any]:
    """Summarise a backtest for JSON.

    Over several symbols, the counts are summed, the return is their mean, and the verdict is pooled.
    """
    from btprep.evaluation.verdict import judge

    if not isinstance(found, dict):
        return found.summary()
    each = {symbol: result.summary() for symbol, result in found.items()}
    sums = {key: sum(summary[key] for summary in each.values()) for key in ("bars", "trades", "total_return")}
    verdict = judge(list(found.values())).summary()
    return sums | {"total_return": sums["total_return"] / len(each), "verdict": verdict, "symbols": each}


def describe(title: str, found: "Result | dict[str, Result]") -> str:
    """Format a backtest's figures as text, ending with the verdict."""
    from btprep.data.instruments import by_symbol
    from btprep.evaluation import wording
    from btprep.evaluation.result import overview, remarks
    from btprep.evaluation.verdict import judge

    results = by_symbol(found)
    heading = f"{title}: {wording.extent(results)}, net of costs"
    if isinstance(found, dict):
        table = overview(found)
    else:
        table, heading = wording.in_words(found.statistics()), f"{heading}, trades: {len(found.trades):,}"
    details = "\n".join([table.to_string(col_space=10), *remarks(results)])
    return f"{heading}\n{textwrap.indent(details, '  ')}\n{judge(list(results.values()))}"
