"""Each ready-made model under `Direct`, after fees, beside the sparse policy and LightGBM.

    python -m benchmarks.models [--futures FOLDER] [--markets NAME ...] [--seeds 1] [MODEL ...]
    python -m benchmarks.models --paths     # PPO along the series against per window, at window 128

Every network has a window of 16, a width of 16 and the default raw channels. A faint market's score is that of
faint_edges.py. The futures' is the net Sharpe ratio from 2011 on, of one fit on the earlier bars of futures.py.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import btprep as bp
from benchmarks import faint_edges, futures
from btprep.encoders import CausalConv
from networks.asset_attention import AssetAttention
from networks.conv2d import StridedConv2D
from networks.conv_attention import ConvAttention
from networks.mlp import MLP
from networks.revin import RevIN
from networks.stacked_lstm import StackedLSTMPolicy
from networks.tcn import TCN
from networks.transformer import Transformer
from networks.variable_selection import VariableSelection
from networks.wavenet import WaveNet

SIZE, FUTURES_FROM = 16, "2011-01-01"
HORIZON, LAGS, SPANS = 4, 4, (1, 3, 8, 24)  # of LightGBM's target, its lagged returns, and its forecast's averages
MARKETS = "interaction", "zigzag"

lstm, dense = (partial(kind, None, units=[SIZE]) for kind in (bp.RecurrentPolicy, bp.FeedForwardPolicy))
MODELS: dict[str, Callable[[], bp.Policy]] = {
    "sparse": bp.SparsePolicy,
    "lstm": lambda: lstm("none"),
    "causal_conv + lstm": lambda: lstm(CausalConv(SIZE, SIZE)),
    "variable_selection + lstm": lambda: lstm(VariableSelection(SIZE)),
    "stacked_lstm": lambda: StackedLSTMPolicy(None, "none", units=[SIZE]),
    "causal_conv": lambda: dense(CausalConv(SIZE, SIZE)),
    "wavenet": lambda: dense(WaveNet(SIZE, SIZE)),
    "tcn": lambda: dense(TCN(SIZE, SIZE)),
    "mlp": lambda: dense(MLP(SIZE, [SIZE])),
    "conv2d": lambda: dense(StridedConv2D(SIZE, units=SIZE)),
    "conv_attention": lambda: dense(ConvAttention(SIZE, SIZE)),
    "transformer": lambda: dense(Transformer(SIZE, patch=4, width=SIZE)),
    "revin": lambda: dense(RevIN(CausalConv(SIZE, SIZE))),
    "lstm + asset_attention": lambda: lstm("none", cross_asset=AssetAttention(), embed={"symbol": 4}),
}


def lightgbm_forecasts(bars: dict[str, pd.DataFrame], market: bp.Market, end: pd.Timestamp) -> pd.DataFrame:
    """Forecast the next bars' scaled return from the sparse policy's features and a few lags, by time and symbol.

    It learns from the bars before `end`, and stops on the last fifth of those.
    """
    import lightgbm

    features = bp.Agent(market=market).fit(bp.split(bars, end)[0], 0).policy.streams["market"].expressions
    lags = [f"lag({features[0]}, {lag})" for lag in range(1, LAGS)]
    tables = bp.compute_features(bars, [*features, *lags])
    x = pd.concat(tables).dropna()
    y = pd.concat({s: each.iloc[:, 0].rolling(HORIZON).sum().shift(-HORIZON) for s, each in tables.items()})[x.index]
    times = x.index.get_level_values(1)
    known = np.unique(times[times < end])[:-HORIZON]
    learns, stops = times < known[len(known) * 4 // 5], times.isin(known[len(known) * 4 // 5 + HORIZON :])
    data = [
        lightgbm.Dataset(x[rows & y.notna()].to_numpy(), y[rows & y.notna()].to_numpy()) for rows in (learns, stops)
    ]
    settings = {"learning_rate": 0.02, "num_leaves": 8, "min_data_in_leaf": 500, "feature_fraction": 0.5, "verbose": -1}
    stopping = lightgbm.early_stopping(50, verbose=False)
    model = lightgbm.train(settings | {"num_threads": 1}, data[0], 1000, data[1:], callbacks=[stopping])
    return pd.Series(model.predict(x.to_numpy()), x.index).unstack(0).sort_index()


def lightgbm_on(case: faint_edges.Case, seed: int) -> float:
    """Return LightGBM's score, with the average and the band that were best on the bars that it stopped on."""
    bars, expected = case.market(case.train + case.test, seed=seed)
    closes, stops = bars[["close"]], slice(case.train * 4 // 5, case.train)
    forecast = lightgbm_forecasts({"x": bars}, bp.Market(), bars.index[case.train]).reindex(bars.index).fillna(0)
    risk = faint_edges.volatility(closes) ** (len(case.powers) > 1)
    aims = [forecast.ewm(span=span).mean().to_numpy() / risk for span in SPANS]
    tried = [(*faint_edges.with_best_band(aim[stops], closes[stops], case.fee), aim) for aim in aims]
    _, band, aim = max(tried, key=lambda each: each[0])
    later = closes[case.train :]
    found = faint_edges.sharpe(faint_edges.follow(aim[case.train :], band), later, case.fee)[0]
    return found / faint_edges.best_rule(case, expected.to_numpy()[case.train :, None], later)


def on_faint_market(model: str, name: str, seeds: int) -> str:
    case = faint_edges.CASES[name]._replace(test=100_000)
    if model == "lightgbm":
        began = time.process_time()
        scores = [lightgbm_on(case, seed) for seed in range(seeds)]
        return f"{np.median(scores):.0%}, {(time.process_time() - began) / seeds:.0f} s"
    if "asset" in model:
        return ""
    found = faint_edges.measure(case._replace(policy=MODELS[model]), range(seeds))
    used = "*" if found["network"].eq(True).any() else ""
    return f"{(found['direct'] / found['best']).median():.0%}{used}, {found['cpu_seconds'].median():.0f} s"


def on_futures(model: str, folder: Path) -> str:
    bars, market = futures.load(folder)
    (train, test), began, used = bp.split(bars, FUTURES_FROM), time.process_time(), ""
    if model == "lightgbm":
        forecast = lightgbm_forecasts(bars, market, pd.Timestamp(FUTURES_FROM)).ewm(span=SPANS[-1]).mean()
        targets, seconds = (
            (forecast / forecast[:FUTURES_FROM].stack().std() / 2).clip(-1, 1),
            time.process_time() - began,
        )
        result = bp.backtest(targets[FUTURES_FROM:], test, market)
    else:
        agent = bp.Agent(MODELS[model](), market, bp.Direct()).fit(train, progress=False)
        seconds, used = time.process_time() - began, "*" * bool(agent.held_out.network)
        result = agent.backtest(test, train)
    return f"{futures.sharpe(result.returns).strip()}{used}, {seconds:.0f} s"


def compare_paths() -> None:
    bars = bp.synthetic.autocorrelated(30_000)
    for name, kind in {"causal_conv": CausalConv, "wavenet": WaveNet, "tcn": TCN}.items():
        encoders = kind(window=128), keras.Sequential([kind(window=128)])  # a container hides encode_series
        agents = [bp.Agent(bp.RecurrentPolicy(encoder=encoder, window=128), algorithm=bp.PPO()) for encoder in encoders]
        for _ in range(4):
            for agent in agents:
                agent.fit(bars, 64 * 64, progress=False)
        fast, slow = (statistics.median(agent.learning_curve["steps_per_second"].iloc[1:]) for agent in agents)
        print(
            f"{name}: {fast:,.0f} steps/s along the series, {slow:,.0f} per window, ratio {fast / slow:.1f}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["lightgbm", *MODELS], help=f"lightgbm, {', '.join(MODELS)}")
    parser.add_argument("--markets", nargs="*", default=MARKETS, help="those of faint_edges.py with one instrument")
    parser.add_argument("--futures", type=Path, help="the folder that futures.py takes")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--paths", action="store_true")
    options = parser.parse_args()
    if options.paths:
        compare_paths()
        return
    warnings.filterwarnings("ignore", "On held-out blocks", bp.BtprepWarning)
    print("| Model |", *(f"{name} |" for name in [*options.markets, *["futures"] * bool(options.futures)]))
    for model in options.models:
        cells = [on_faint_market(model, name, options.seeds) for name in options.markets]
        cells += [on_futures(model, options.futures)] if options.futures else []
        print(f"| `{model}` |", *(f"{cell} |" for cell in cells), flush=True)
    print("* The network improved on the linear path, and was used. Times are a fit's, in CPU seconds.")


if __name__ == "__main__":
    main()
