"""Long random stories of missed runs, kills, partial fills, holidays and faulty bars, told to `btprep predict`.

The user places every order that is printed, and must then hold just what is wanted.
"""

import functools
import json
import warnings
from contextlib import suppress

import numpy as np
import pytest

import btprep as bp
from btprep.data.io.options import ReadOptions
from btprep.live.predicting import Predictor, RealAccount
from tests.live.feeds import RULE, hourly

SYMBOLS, CASH = ("a", "b"), 5000.0
PRICES = ["open", "high", "low", "close"]


@functools.cache
def agent(stops):
    rules = {"intrabar": True, "stop_loss": 0.004} if stops else {}
    return bp.Agent(bp.Rule(RULE), bp.Market(portfolio=True, fee=0, cash=CASH, max_drawdown=0.9, **rules))


class Killed(BaseException):
    pass


class Broker:
    """An account of one symbol. Its orders wait for the next bar, and lapse if that does not fill them."""

    def __init__(self):
        self.units = self.waiting = self.cash = self.close = 0.0
        self.stop = None

    def pass_bar(self, bar, fraction):
        self.trade(fraction * self.waiting, bar.open)
        self.waiting, self.close = 0.0, bar.close
        if self.stop and (bar.low <= self.stop < bar.open if self.units > 0 else bar.high >= self.stop > bar.open):
            self.trade(-self.units, self.stop)

    def trade(self, units, price):
        self.units, self.cash = self.units + units, self.cash - units * price


class Story:
    def __init__(self, seed, length, real, folder):
        self.rng, self.real, self.state = np.random.default_rng(seed), real, folder / "state"
        self.brokers, self.feed, self.answers = {symbol: Broker() for symbol in SYMBOLS}, [], []
        self.bars = {symbol: hourly(length, seed=2 * seed + n) for n, symbol in enumerate(SYMBOLS)}
        for bars in self.bars.values():
            bars.iloc[self.rng.integers(20, length) :, :4] *= 0.5 if self.rng.random() < 0.5 else 1  # a real crash
        self.bad_ticks = set()

    def happens(self, chance):
        return self.rng.random() < chance

    def pass_time(self, row):
        for symbol in SYMBOLS if row < 5 or self.happens(0.8) else [self.rng.choice(SYMBOLS)]:
            bar = self.bars[symbol].iloc[row].copy()
            self.brokers[symbol].pass_bar(bar, self.rng.choice([0, 0.5]) if self.real and self.happens(0.2) else 1)
            recent = any((symbol, row - n) in self.bad_ticks for n in range(1, 6))  # two in a row pass for a crash
            if row > 5 and not recent and self.happens(0.04):
                bar[PRICES] *= self.rng.choice([0.01, 100])
                self.bad_ticks.add((symbol, row))
            self.feed.append(",".join(map(str, [bar.name.isoformat(), symbol, *bar[PRICES]])))

    def run(self):
        """Run the command on the latest lines of the feed. It may be killed as it prints, or meet a faulty line."""
        brokers, trader = (
            self.brokers,
            agent(self.real).live(self.state if self.state.exists() else None, symbols=SYMBOLS),
        )
        units = {symbol: x.units for symbol, x in brokers.items()}
        equity = CASH + sum(x.cash + x.units * x.close for x in brokers.values())
        account = RealAccount({"units": units, "equity": equity}) if self.real else None
        faulty = ["2999-01-01T00:00:00+00:00,a,1,1,1,1"] if self.happens(0.05) else []
        text = "\n".join([",".join(["time", "symbol", *PRICES]), *self.feed[-40:], *faulty, ""])
        options = ReadOptions(all_symbols=True, bad_bars="drop")
        with warnings.catch_warnings(action="ignore", category=bp.BtprepWarning):
            Predictor(trader, self.state, options, True, self.place, account).run_pipe([text.encode()])

    def place(self, line):
        if self.happens(0.08):
            raise Killed
        self.answers.append(answer := json.loads(line))
        row = self.bars["a"].index.get_loc(answer["time"])
        for symbol, order in (answer["order"] or {}).items():
            broker, doubted = self.brokers[symbol], symbol in answer.get("doubted", ())
            assert doubted or (symbol, row) not in self.bad_ticks
            assert not (doubted and order)
            broker.waiting += order
            broker.stop = answer["levels"][symbol]["stop"] if self.real else None
            if order or not self.real:
                assert broker.units + broker.waiting == pytest.approx(answer["wanted"][symbol], abs=1e-9)


@pytest.mark.parametrize("real", [False, True], ids=["paper", "real"])
@pytest.mark.parametrize(
    ("seed", "length"), [(0, 60), *(pytest.param(n, 250, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
def test_placing_every_printed_order_holds_just_what_is_wanted(seed, length, real, tmp_path):
    story, missed, settled = Story(seed, length, real, tmp_path), 0, 0
    for row in range(length):
        story.pass_time(row)
        missed = max(missed - 1, 0) or story.happens(0.08) * story.rng.integers(1, 5)
        while not missed:
            with suppress(Killed):
                story.run()
                last = story.answers[-1]
                for symbol, broker in story.brokers.items():
                    has_a_bar = any(x.startswith(f"{last['time']},{symbol}") for x in story.feed[-2:])
                    if has_a_bar and last["order"] and symbol not in last.get("doubted", ()):
                        assert broker.units + broker.waiting == pytest.approx(last["wanted"][symbol], abs=1e-9)
                        assert abs(last["wanted"][symbol]) * broker.close < 2 * last["equity"]
                        settled += 1
                break
            missed = int(story.happens(0.5))
    times = [x["time"] for x in story.answers]
    assert times == [x.isoformat() for x in story.bars["a"].index[: len(times)]]
    assert settled > length / 2
    assert not story.answers[-1]["halted"]
