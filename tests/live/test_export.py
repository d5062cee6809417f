import numpy as np
import pytest

import btprep as bp
from tests.live.agents import STOCKS, assert_same, backtested, exported, rows_of, several, single


@pytest.fixture(scope="module")
def portfolio(tmp_path_factory):
    return exported(several("portfolio"), STOCKS, tmp_path_factory.mktemp("export"), history=10)


@pytest.mark.slow
def test_without_btprep_it_makes_the_decisions_of_a_backtest_under_every_rule(portfolio):
    assert_same(portfolio[0], backtested(several("portfolio"), STOCKS))


def test_it_takes_a_real_account_as_a_trader_does(portfolio):
    trader, (*earlier, last) = several("portfolio").live(), rows_of(STOCKS)
    for row in earlier:
        trader.step(row)
    target = trader.step(last, units=dict.fromkeys(STOCKS, 1), equity=5e6)
    found = portfolio[1]["real"]
    assert (found["held"], found["equity"]) == ([1, 1, 1], [pytest.approx(5e6)])
    np.testing.assert_allclose([found["target"], found["wanted"]], [[*target.values()], [*trader.wanted.values()]])


def test_it_refuses_bad_bars_and_says_why(portfolio):
    reasons = "must be later than the last", "a price must be a positive number", "is NaN"
    reasons += "that is far outside the bar", "equity is 0", "That row is] [2]"
    for reason, message in zip(reasons, portfolio[1]["refusals"], strict=True):
        assert reason in message


def test_it_overwrites_nothing_but_an_export(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(bp.RunError, match="other than an earlier export"):
            single().export(path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
