"""Moves in price that are more likely a fault or a split than trading."""

import numpy as np
import pandas as pd

from btprep.data.options import option
from btprep.data.report import Report, counted

_SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
_TOLERANCE = np.where(_SPLITS < 2, 0.015, 0.05)


def usual_move(close: np.ndarray) -> float:
    """The median size of the log returns that are not zero, from a sample of them."""
    stride = len(close) // 100_000 + 1
    moves = np.abs(np.log(close[1::stride] / close[:-1:stride]))
    return float(np.median(moves[moves > 0])) if moves.any() else 0.0


def find_jumps(bars: pd.DataFrame) -> pd.Series:
    """The changes from close to close of more than 2% and 20 usual moves, largest first."""
    close = bars["close"].to_numpy()
    moves = pd.Series(np.log(close[1:] / close[:-1]), bars.index[1:])
    jumps = moves[moves.abs() > min(max(0.02, 20 * usual_move(close)), np.log(1.9))]
    return np.expm1(jumps.sort_values(key=abs, ascending=False))


def warn_of_splits(bars: pd.DataFrame, name: str, report: Report) -> None:
    """A split opens at a simple fraction of the last close and stays there, while the adjusted close carries on."""
    opens, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    ratios = close[:-1] / opens[1:]
    suspects = np.flatnonzero((ratios > 1.45) | (ratios < 1 / 1.45))[:10_000]
    if not len(suspects):
        return
    gaps, moves = np.log(ratios[suspects]), np.log(close[suspects] / close[suspects + 1])
    likely = (np.abs(np.abs(gaps)[:, None] - np.log(_SPLITS)) < _TOLERANCE).any(axis=1)
    likely &= np.abs(gaps) > 8 * usual_move(close) if len(close) > 5 else True
    cure = "Use prices that are adjusted for splits."
    if "adj_close" in bars:
        adjusted = bars["adj_close"].to_numpy()
        with np.errstate(all="ignore"):
            likely = np.abs(np.log(adjusted[suspects] / adjusted[suspects + 1]) - moves) > 0.3
        cure = f"To take splits out, set {option('adjusted')}."
    if likely.any():
        at = suspects[likely][0]
        report.warnings.append(
            f"The prices of {name!r} seem to have {counted(int(likely.sum()), 'unadjusted split')}: at "
            f"{bars.index[at + 1].isoformat()} the price goes from {close[at]:g} to {opens[at + 1]:g}. {cure}"
        )
