"""Converts markets saved by release 0.2.0, whose defaults differed, so that old runs and traders trade as before."""

from collections.abc import Mapping
from typing import Any

from btprep.market.settings import Market, market_from

OLD_DEFAULTS = {"multiplier": 1.0, "spread": 0.0, "max_leverage": 4.0, "tradable": None}
# The settings that `upgraded` adds to reproduce the fixed behaviour of 0.2.0.
ADDED = "margin", "margin_rate", "futures", "fixed_universe", "band_of", "volatility_of", "max_scale"


def saved_market(table: Mapping[str, Any], code: Mapping[str, Any]) -> Market:
    """Build the market of a saved run or result. Every setting is saved, so a table without `margin` is from 0.2.0."""
    return market_from(table if "margin" in table else upgraded(table), code)


def upgraded(table: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the settings of a 0.2.0 market into those of a market that trades in the same way."""
    old = OLD_DEFAULTS | dict(table)
    new = old | {"margin": None, "max_leverage": None, "tradable": old["tradable"] or True}
    new |= {"multiplier": None} if old["multiplier"] == 1 else {"futures": False}
    if old.get("target_volatility") or old["max_leverage"] != OLD_DEFAULTS["max_leverage"]:
        new |= {"volatility_of": "asset", "max_scale": old["max_leverage"]}
    if old.get("portfolio") or old.get("pair"):
        new["fixed_universe"] = True
    if old.get("interest"):
        new["margin_rate"] = 0.0
    if old.get("band"):
        new["band_of"] = "equity"
    return new


def as_released(market: Market) -> dict[str, Any]:
    """Return the settings that differ from their defaults, as 0.2.0 wrote them in the digest of a trader's state.

    The market may have been `upgraded`, or made by the same program as before.
    """
    table = market.model_dump(mode="json", exclude_defaults=True)
    table |= {"max_leverage": table["max_scale"]} if "max_scale" in table else {}
    table = {name: x for name, x in table.items() if name not in ADDED and (name, x) != ("tradable", True)}
    return {name: x for name, x in table.items() if name not in OLD_DEFAULTS or x != OLD_DEFAULTS[name]}
