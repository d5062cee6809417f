from dataclasses import replace

import numpy as np
import pytest

import btprep as bp
from btprep.cli.terminal import describe, summarise
from tests.cli.commands import btprep
from tests.evaluation.strategies import bars_from, trade
from tests.market import markets


@pytest.fixture(scope="module")
def result():
    bars = bp.synthetic.autocorrelated(2000)
    return trade(bars, np.sign(bars["close"] - bars["open"]), fee=0.0001)


def test_a_description_sets_the_agent_beside_the_baselines_and_ends_with_the_verdict(result):
    lines = describe("Held out", result).splitlines()
    assert lines[0].startswith("Held out: 2,000 bars, 2020-01-01T00:00:00 to 2020-01-02T09:19:00")
    assert " ".join(lines[1].split()) == "agent flat buy and hold random timing"
    assert lines[2].split()[:2] == ["return", f"{result.total_return:+.1%}"]
    assert lines[-1] == str(result.verdict())


def test_several_symbols_get_a_row_each_their_mishaps_and_one_verdict(result):
    times = result.frame.index
    ruined = trade(bars_from(np.full(100, 0.02)), np.full(100, -1))
    found = {"halted": replace(result, halted_at=times[-1]), "carried": replace(result, carried=times[:2]), "x": ruined}
    lines = [line.strip() for line in describe("Backtest", found).splitlines()]
    assert "4,100 bars of 3 instruments" in lines[0]
    assert [line.split()[0] for line in lines[2:5]] == list(found)
    assert lines[5].startswith("halted: A limit on drawdown or profit ended trading at 2020-01-02T09:19:00")
    assert lines[6].startswith("carried: A position was carried past the trading hours 2 times")
    assert lines[7].startswith(f"x: The account was ruined at {ruined.ruined_at.date()},")
    sentence = "No edge: an account was ruined. Costs, all by default: fee 0.01%, slippage 0 and spread 0."
    assert lines[8:] == [summarise(found)["verdict"]["sentence"]] == [sentence]


def test_a_raw_indicator_is_said_to_be_cut_back_unless_the_market_offers_such_positions():
    bars = markets.bars_of([100] * 5)
    said = [describe("Backtest", markets.trade(markets.free(positions=x), bars, [55] * 5)) for x in ([0, 1], [0, 55])]
    assert "[0.0, 1.0], were cut back on 5 of 5 bars. A position of 1 is fully long" in said[0]
    assert "cut back" not in said[1]


def test_a_portfolio_lists_its_best_and_worst_assets_and_sums_the_rest():
    bars = {f"s{n}": markets.bars_of([100, 100, 100 + n]) for n in range(20)}
    result = markets.trade(markets.free(portfolio=True), bars, np.ones((3, 20)))
    lines = [line.split() for line in describe("Backtest", result).splitlines()]
    rows = lines[lines.index(["profit", "by", "asset", "net", "gross"]) + 1 :][:11]
    assert (rows[0], rows[5], rows[10]) == (
        ["s19", "9.50", "9.50"],
        ["(10", "others)", "47.50", "47.50"],
        ["s0", "0", "0"],
    )
    assert sum(x["net"] for x in summarise(result)["by_asset"].values()) == pytest.approx(95)


def test_the_version_is_printed():
    assert btprep("--version") == (0, f"btprep {bp.__version__}\n", "")
