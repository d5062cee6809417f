import numpy as np
import pytest

from btprep import Market
from btprep.market import quick
from btprep.market.broker import settle
from btprep.market.observation import observe
from btprep.market.orders import order
from btprep.market.state import open_accounts
from tests.market.markets import REAL, THREE, panel_of


@pytest.mark.parametrize(
    ("bars", "rules"),
    [(REAL, {"lot": 1}), (THREE, {"portfolio": True, "continuous": True}), (THREE, {"pair": ["spx", "oil"]})],
)
def test_the_rules_give_exactly_what_they_do_on_numpy(bars, rules):
    market = Market(**rules, stop_loss=0.01, slippage=0.001)
    panel = panel_of(market, bars)

    def trade(xp):
        rng, shape = np.random.default_rng(0), (4, len(panel.frames))
        account, rows = open_accounts(market, 4, len(panel.instruments)), np.arange(4) * 500 + 100
        for step in range(20):
            account = order(xp, market, account, rng.integers(-1, 2, shape), panel.at(rows + step))
            account = settle(xp, market, account, bar := panel.at(rows + step + 1)).after
        return *account, observe(xp, market, account, bar, np.full(shape, 0.01))

    np.testing.assert_equal(trade(quick), trade(np))
