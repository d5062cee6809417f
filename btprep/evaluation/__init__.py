"""Backtests, and their results beside a baseline."""

from btprep.evaluation.result import Result

__all__ = ["Result"]
