from dataclasses import replace

import numpy as np
import pytest

import btprep as bp
from btprep.cli.terminal import describe, summarise
from tests.cli.commands import btprep
from tests.evaluation.strategies import bars_from, trade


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


def test_ruin_by_a_raw_indicator_is_put_down_to_that_unless_the_market_offers_such_positions():
    ruined = trade(bars_from(np.full(100, -0.02)), np.full(100, 55))
    assert "It asked for up to 55 times its equity" in describe("Backtest", ruined)
    for meant in [{"positions": [0, 55]}, {"leverage": 55}, {"leverage": 2, "target_volatility": 1}]:
        assert "It asked" not in describe("Backtest", replace(ruined, market=bp.Market(**meant)))


def test_the_version_is_printed():
    assert btprep("--version") == (0, f"btprep {bp.__version__}\n", "")
