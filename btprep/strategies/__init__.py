"""`StrategyProtocol`, and the policies, rules, forecasters and ensembles that implement it."""

from btprep._runtime import backend as _backend  # noqa: F401
