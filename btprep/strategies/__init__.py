"""The `Strategy` protocol, and the policies, rules, forecasters and ensembles that keep it."""

from btprep._runtime import backend as _backend  # noqa: F401
