"""One small agent of each kind of strategy, on real daily bars, built once."""

import functools

import keras

import btprep as bp
from btprep.encoders import CausalConv
from btprep.layers import AlongSeries, Features, ForecastData, ForwardReturn
from tests.helpers import small_agent
from tests.live.agents import restless
from tests.market.markets import REAL

TRAIN, TEST = REAL[:200], REAL[200:320]
MARKET = bp.Market(fee=0.0005, stop_loss=0.02, episode_bars=20)
RULE = "hold(rsi(close, 3) < 30, rsi(close, 3) > 55) - (close > 1.01 * sma(close, 10)) / 2"


def forecaster(stretch=None, position="clip(ema(forecast, 2), -1, 1)", outputs=1, **data):
    features = Features(["zscore(diff(log(close)), 8)", "standardise(close / ema(close, 3))"], ["close"])
    data = ForecastData(features, window=4, target=ForwardReturn(volatility_period=10), stretch=stretch, **data)
    bars = data.input()
    encoder = AlongSeries(CausalConv(4, filters=3)) if stretch else CausalConv(4, filters=3)
    output = keras.layers.Dense(outputs)(encoder(keras.layers.Cropping1D((data.lead_in, 0))(features(bars))))
    return bp.Forecaster(keras.Model(bars, output), data, position, epochs=2)


def untrained(kind, seed=0):
    if kind == "ensemble":
        members = [bp.Rule(RULE), bp.Agent(forecaster(), MARKET), small_agent(market=MARKET, seed=seed)]
        return bp.Agent(bp.Ensemble(members, weights=[1, 2, 1]), MARKET, seed=seed)
    return bp.Agent(bp.Rule(RULE) if kind == "rule" else forecaster(), MARKET, seed=seed)


@functools.cache
def agent_of(kind):
    """The rule is never fitted. The ensemble's policy decides every other bar, among positions of its own."""
    if kind == "policy":
        return restless(
            small_agent(market=MARKET.model_copy(update={"positions": (-0.5, 0, 1), "decide_every": 2})), TRAIN
        )
    if kind == "ensemble":
        return bp.Agent(bp.Ensemble(list(map(agent_of, ["rule", "forecaster", "policy"])), weights=[1, 2, 1]), MARKET)
    agent = untrained(kind)
    return agent if kind == "rule" else agent.fit(TRAIN, progress=False)
