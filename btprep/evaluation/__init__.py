"""Backtests, and how their results compare with baselines and with luck."""

from btprep.evaluation.audit import Audit
from btprep.evaluation.result import Result
from btprep.evaluation.verdict import Verdict

__all__ = ["Audit", "Result", "Verdict"]
