"""A trained agent on one bar at a time: as an object, as a backtrader strategy, and as a SavedModel."""

from typing import Any

from btprep.live.trader import Trader

__all__ = ["AgentStrategy", "Trader"]


def __getattr__(name: str) -> Any:
    if name != "AgentStrategy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from btprep.live.cerebro import AgentStrategy  # backtrader loads only for those who ask for it

    return AgentStrategy
