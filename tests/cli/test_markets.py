"""Whole jobs from a config file, on files as vendors write them."""

import json

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.cli.commands import btprep
from tests.helpers import SMALL_CONFIG
from tests.market.markets import REAL


def command(*arguments):
    status, printed, said = btprep(*arguments, "--json")
    assert status == 0, said
    return json.loads(printed)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Train on the files with these lines under [market], then audit the run on all its bars."""
    monkeypatch.chdir(tmp_path)

    def run(files, market, *options, more=""):
        (tmp_path / "job.toml").write_text(SMALL_CONFIG.replace("[market]", f"[market]\n{market}") + more)
        trained = command("train", files, "--config", "job.toml", "--steps", "64", "--out", "run", *options)
        return trained, command("backtest", "run", files, "--audit", "--csv", "out.csv"), pd.read_csv("out.csv")

    return run


@pytest.mark.slow
def test_minute_bars_with_a_spread_column_in_london_and_new_york_hours(job):
    times = pd.date_range("2024-03-08 14:00", "2024-03-11 09:00", freq="min")  # New York's clocks change on the Sunday
    times = times[(times < "2024-03-08 22:00") | (times >= "2024-03-11")]
    bars = bp.synthetic.autocorrelated(len(times), price=1.09).set_axis(times)
    bars.assign(Spread=np.random.default_rng(0).integers(2, 15, len(bars))).to_csv("fx.csv", index_label="time")
    market = """
        positions = [-1, 1]
        spread = { name = "Spread", scale = 0.00001 }
        hours = ["Mon-Fri 08:00-16:30 Europe/London", "Mon-Fri 09:30-16:00 America/New_York"]
        max_gap = "1h"
    """
    _, report, table = job("fx.csv", market, more='[data]\ntimezone = "UTC"')
    assert report["audit"]["agrees"]
    assert report["audit"]["unchecked"] == ["sizing", "ruin", "hours", "spread"]
    flat = table.time[table.target == 0]
    assert (flat.iloc[0], flat.iloc[-1]) == ("2024-03-08T20:58:00+00:00", "2024-03-11T07:59:00+00:00")
    assert len(flat) == flat.index[-1] - flat.index[0] + 1
    assert report["profit"]["spread"] < 0


@pytest.mark.slow
def test_hourly_bars_with_funding_on_one_row_in_eight_and_a_reward_of_ones_own(job, tmp_path):
    bars = bp.synthetic.autocorrelated(600).set_axis(pd.date_range("2024", periods=600, freq="h"))
    bars.assign(funding_rate=np.where(np.arange(600) % 8, np.nan, 1e-4)).to_csv("perp.csv", index_label="time")
    (tmp_path / "own.py").write_text("def calm(outcome):\n    return outcome.log_return - 1e-4 * outcome.turnover\n")
    market = 'positions = [0.5, 1]\nfunding = "funding_rate"\nreward = "calm"'
    trained, report, _ = job("perp.csv", market, "--code", "own.py", "--validation", "0.2")
    assert (trained["test"]["bars"], report["audit"]["agrees"]) == (120, True)
    assert -1.2 < report["profit"]["funding"] / (1e-4 * 1e5 * 600 / 8) < -0.4
    assert len(bp.load("run").validation_curve) == 1


@pytest.mark.slow
@pytest.mark.parametrize("market", ["portfolio = true", ""])
def test_thirty_daily_stocks_that_list_and_delist_at_different_dates(job, tmp_path, market):
    (tmp_path / "stocks").mkdir()
    rng, symbols = np.random.default_rng(0), [f"{a}{b}X" for a in "ABCDEF" for b in "KLMNO"]
    for seed, symbol in enumerate(symbols):
        bars = bp.synthetic.autocorrelated(300, volatility=0.02, seed=seed).set_axis(REAL.index[:300])
        bars[rng.integers(100) * (seed > 0) : 300 - rng.integers(100) * (seed > 0)].to_csv(f"stocks/{symbol}.csv")
    _, report, table = job(
        "stocks", f"positions = [-1, 1]\n{market}", more="" if market else "[data]\nall_symbols = true"
    )
    assert list(table.filter(like="target")) == [f"target_{symbol}" for symbol in symbols]
    sizes = table.filter(like="target").abs()
    np.testing.assert_allclose(sizes[(sizes > 0).all(axis=1)].iloc[0], 1 / 30 if market else 1)
    assert not market or sizes.max(axis=None) > 1 / 20  # those that are listed share the account
    assert all(audit["agrees"] for audit in ([report["audit"]] if market else report["audit"].values()))

    two = [f"stocks/{symbol}.csv" for symbol in symbols[:2]]  # other files are read as the run read its own
    assert command("train", *two, "--from", "run", "--steps", "0", "--test", "0", "--out", "next")["steps"] == 0
    assert market or list(command("backtest", "run", *two)["symbols"]) == symbols[:2]
