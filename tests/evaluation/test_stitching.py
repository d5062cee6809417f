from dataclasses import replace

import numpy as np
import pytest

import btprep as bp
from btprep.evaluation.breakdown import break_down, growth_of
from btprep.evaluation.result import stitch
from tests.evaluation.strategies import CASH, bars_from, drifting, momentum, trade


@pytest.fixture(scope="module")
def parts():
    rng = np.random.default_rng(0)
    bars = bars_from(drifting(rng, 300), gaps=0.3)
    targets = momentum(rng, bars["close"])
    return [trade(bars[start : start + 100], targets[start : start + 100], fee=0.001) for start in (0, 100, 200)]


def test_returns_compound_and_the_rest_adds_up(parts):
    whole = stitch([replace(parts[0], trained_on=0.6), *parts[1:]])
    assert 1 + whole.total_return == pytest.approx(np.prod([1 + x.total_return for x in parts]))
    assert 1 + whole.buy_and_hold_return == pytest.approx(np.prod([1 + x.buy_and_hold_return for x in parts]))
    assert (len(whole.frame), len(whole.trades)) == (300, sum(len(x.trades) for x in parts))
    assert whole.trained_on == pytest.approx(0.2)
    assert -whole.profit["fee"] == pytest.approx(0.001 * (whole.trades["size"].abs() * whole.trades["price"]).sum())


def test_positions_and_costs_explain_the_curve_across_the_joins(parts):
    """Also where an asset is in only some of the parts."""
    renamed = {name: getattr(parts[1], name).add_prefix("other ") for name in ("opens", "closes", "exposures")}
    for whole in (stitch(parts), stitch([parts[0], replace(parts[1], **renamed), parts[2]])):
        np.testing.assert_allclose(growth_of(break_down(whole)), whole.frame["equity"] / CASH, rtol=1e-10)


def test_buy_and_hold_buys_afresh_in_each_part_as_an_agent_that_is_always_long_does():
    bars = bars_from(drifting(np.random.default_rng(0), 200), gaps=0.3)
    whole = stitch([trade(part, np.ones(100), fee=0.001) for part in (bars[:100], bars[100:])])
    table = whole.statistics().loc[["turnover", "exposure"]]
    np.testing.assert_allclose(table["buy_and_hold"], table["agent"], rtol=1e-9)


@pytest.mark.filterwarnings("error")
def test_nothing_follows_a_total_loss(parts):
    wiped_out = trade(bars_from(np.r_[np.zeros(50), 3.0, np.zeros(49)]), np.full(100, -1))
    whole = stitch([wiped_out, *parts[1:]])
    assert (whole.total_return, whole.ruined_at) == (-1, wiped_out.ruined_at)
    assert whole.summary()["verdict"]["finding"] == "ruin"


def test_parts_out_of_order_are_refused(parts):
    with pytest.raises(bp.DataError, match="in order, and without overlap"):
        stitch(parts[::-1])
