"""A backtest as a dict that is ready for JSON."""

from typing import Any

from btprep.evaluation.baselines import Comparison
from btprep.evaluation.breakdown import exposures_over_time
from btprep.evaluation.record import EVENTS, BacktestRecord
from btprep.evaluation.round_trips import trade_statistics
from btprep.evaluation.statistics import profit, total_return
from btprep.evaluation.verdict import judge
from btprep.evaluation.wording import events, strict


def summary_of(result: BacktestRecord, comparison: Comparison, trials: int | None = None) -> dict[str, Any]:
    """Gather a backtest's headline figures, its tables, its verdict and all that a reader should know beside them."""
    frame, verdict = result.frame, judge([result], trials=trials).summary()
    summary = {
        "start": frame.index[0].isoformat(),
        "end": frame.index[-1].isoformat(),
        "bars": len(frame),
        "trades": len(result.trades),
        "total_return": total_return(frame["equity"]),
        "buy_and_hold_return": total_return(frame["buy_and_hold"]),
        "ruined_at": None if result.ruined_at is None else result.ruined_at.isoformat(),
        "halted_at": None if result.halted_at is None else result.halted_at.isoformat(),
        **{name: len(getattr(result, name)) for name in EVENTS},
        **{name: verdict[name] for name in ("costs", "default_costs")},
        "profit": profit(result).to_dict(),
        "by_asset": result.by_asset.to_dict("index"),
        "exposure": exposures_over_time(result).agg(["mean", "min", "max"]).to_dict(),
        "limited": dict(result.limited),
        "delistings": [{"time": time.isoformat(), **row} for time, row in result.delistings.iterrows()],
        "statistics": comparison.statistics().to_dict(),
        "round_trips": trade_statistics(result.round_trips).to_dict(),
        "verdict": verdict,
        "events": list(events({"": result})),
        "remarks": comparison.remarks,
    }
    return strict(summary)
