"""A rule that compiles quickly, hourly bars for it, and ways to run the command and to set the clock."""

import functools
import json
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import btprep as bp
from tests.cli.commands import btprep

RUN = Path(__file__).parents[1] / "samples" / "run-1"  # the command looks for a run, but is handed another agent
RULE = "sign(close - sma(close, 4))"


def hourly(count, start="2023-01-02", seed=3):
    bars = bp.synthetic.autocorrelated(count, volatility=0.004, seed=seed)
    return bars.set_axis(pd.date_range(start, periods=count, freq="h", tz="UTC", name="time"))


HOURLY = hourly(600)
PAST, NEW = HOURLY[:400], HOURLY[400:]


@functools.cache
def trend():
    return bp.Agent(bp.Rule(RULE), bp.Market(fee=0.0005, stop_loss=0.05)).fit(PAST)


def scaled(bars, ratio):
    return bars.assign(**{name: bars[name] * ratio for name in bars if name.endswith(("open", "high", "low", "close"))})


def run(trader, bars):
    """The target, the units wanted and the equity at each bar."""
    rows = [(trader.step(bar), trader.wanted, trader.equity) for bar in bars.itertuples()]
    return pd.DataFrame(rows, bars.index, ["target", "wanted", "equity"])


@contextmanager
def silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", bp.BtprepWarning)
        yield


def set_clock(monkeypatch, now):
    """For live code alone, on a machine whose own zone is UTC."""
    clock = SimpleNamespace(time=pd.Timestamp(now).timestamp, localtime=lambda _: SimpleNamespace(tm_gmtoff=0))
    monkeypatch.setattr("btprep.live.feed.clock", clock)


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """The command, in this process, on a compiled agent: its status, answers and errors. Frames become files."""

    def command(*arguments, stdin="", agent=trend, name="predict"):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("btprep.agent.load", lambda *_: agent())
        arguments = list(arguments)
        for at, given in enumerate(arguments):
            if isinstance(given, pd.DataFrame):
                arguments[at] = f"bars{at}.csv"
                given.to_csv(arguments[at])
        status, printed, said = btprep(name, RUN, *arguments, stdin=stdin if isinstance(stdin, str) else stdin.to_csv())
        return status, list(map(json.loads, printed.splitlines())), said

    return command
