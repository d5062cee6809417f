"""The profiler, which measures the time and memory of each stage of training."""

from btprep.profiling.result import Profile

__all__ = ["Profile"]
