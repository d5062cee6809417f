"""Backtests, and their results beside a baseline."""

from btprep.evaluation.readout import Readout
from btprep.evaluation.result import Result

__all__ = ["Readout", "Result"]
