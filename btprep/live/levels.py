"""Works out what a trader's user is shown: the units, the order, and the prices at which to rest orders."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

from btprep.live.state import Doubts, LiveAccount
from btprep.market import Market
from btprep.market.broker import average_price, holding
from btprep.market.exits import levels
from btprep.market.state import LIMIT, Array, Fill

NAMES = "limit", "stop", "take_profit", "exit_units"


def positions(
    xp: ModuleType, live: LiveAccount, doubts: Doubts, read: Callable[[Array], Array] = lambda x: x
) -> dict[str, Array]:
    """Return the units `held`, those `wanted` and the `order`, each [B, A]. A doubted asset wants what it holds.

    `live` and `doubts` may hold indices into a packed state, if `read` turns those into values.
    """
    held, wanted = read(live.account.size), read(live.account.ordered)
    order, doubted = read(live.orders.latest), read(doubts.units)
    sure = xp.isnan(doubted)
    return {"held": xp.where(sure, held, doubted), "wanted": xp.where(sure, wanted, doubted), "order": order}


def resting_levels(xp: ModuleType, market: Market, live: LiveAccount, doubts: Doubts) -> dict[str, Array]:
    """Return the order's `limit`, the nearer `stop`, the `take_profit`, and the `exit_units` that those two close.

    Each is [B, A], and NaN where there is none. The exits are for what will be held once the order has filled, at its
    limit or else at this close. But a limit may not fill, so beside one they are for what is held already, if anything.
    """
    account, close = live.account, live.close
    none = xp.zeros_like(close) + np.nan
    limit = account.working.get(LIMIT, xp.zeros_like(close))
    size = xp.where((limit > 0) & (account.size != 0), account.size, account.ordered)
    price = xp.where(limit > 0, limit, close)
    after = holding(xp, account, size, average_price(xp, account, size, Fill(size - account.size, price, price)))
    exits = levels(xp, market, after) if market.intrabar else {}
    found = {
        "limit": xp.where(xp.isnan(doubts.units), limit, none),
        "stop": none,
        "take_profit": exits.pop("take_profit", none),
    }
    for level in exits.values():
        found["stop"] = xp.where(size * found["stop"] > size * level, found["stop"], level)
    shown = {name: xp.where((x > 0) & ((size != 0) | (name == "limit")), x, none) for name, x in found.items()}
    return shown | {"exit_units": xp.where(xp.isnan(shown["stop"]) & xp.isnan(shown["take_profit"]), none, size)}
