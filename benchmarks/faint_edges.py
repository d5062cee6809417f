"""How much of a faint edge `Direct` finds after fees, beside a ridge regression.

    python benchmarks/faint_edges.py [--seeds 5] [--first-seed 0] [--ppo] [NAME ...]

Each learner is given a market's first bars and the fee. Its score is its net Sharpe ratio on the bars that follow, as a
fraction of the best rule's, which knows the true expected return. Direct's positions come from its backtest.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import btprep as bp
from btprep.encoders import CausalConv

TRAIN, TEST, TEST_SEED = 50_000, 200_000, 1000  # the test is long, so that a score measures a strategy and not its luck
FEE, HOURS_A_YEAR = 0.0005, 8766
MARKET = bp.Market(fee=FEE, ruin=0)


class Case(NamedTuple):
    market: Callable[..., bp.synthetic.Planted]
    policy: Callable[[], bp.Policy | None] = lambda: None


def convolutions() -> bp.Policy:
    return bp.FeedForwardPolicy(["volscale(log_returns(close), 256)"], CausalConv(16, 16), units=[16], account=[])


def average_of_flow(learn: bool) -> bp.Policy:
    period = "4, learn=True, max_period=100" if learn else "4"
    return bp.SparsePolicy([f"ema(flow, {period}) * 4"])


synthetic = bp.synthetic
CASES = {
    "trend": Case(synthetic.trend),
    "reversal": Case(synthetic.reversal),
    "factor": Case(synthetic.factor),
    "regime": Case(synthetic.regime),
    "nothing": Case(synthetic.nothing),
    "zigzag": Case(synthetic.zigzag),
    "zigzag-conv": Case(synthetic.zigzag, convolutions),
    "flow-fixed": Case(synthetic.order_flow, partial(average_of_flow, learn=False)),
    "flow-learned": Case(synthetic.order_flow, partial(average_of_flow, learn=True)),
}


def sharpe(positions: np.ndarray, close: pd.Series) -> float:
    """The yearly net Sharpe ratio of holding `positions[n]` from close n to the next."""
    net = positions[:-1] * close.pct_change().to_numpy()[1:] - FEE * np.abs(np.diff(positions, prepend=0))[:-1]
    return float(net.mean() / net.std() * HOURS_A_YEAR**0.5) if net.std() else 0.0


def follow(aim: np.ndarray, band: float) -> np.ndarray:
    """Positions that trade only as far as the edge of a band around the aim."""
    positions = [0.0]
    for low, high in zip((aim - band).tolist(), (aim + band).tolist(), strict=True):
        positions.append(low if positions[-1] < low else high if positions[-1] > high else positions[-1])
    return np.array(positions[1:])


def best_band(aim: np.ndarray, close: pd.Series) -> float:
    return max(aim.std() * np.linspace(0, 1.5, 16), key=lambda band: sharpe(follow(aim, band), close))


def best_rule(test: bp.synthetic.Planted) -> float:
    """The yardstick: a position in proportion to the true expected return, with the band that is best on the test."""
    aim, close = test.expected.to_numpy(), test.bars["close"]
    return sharpe(follow(aim, best_band(aim, close)), close)


def feature_bank(bars: pd.DataFrame) -> np.ndarray:
    """Where a practitioner would start: returns over four horizons in units of volatility, and the extra columns."""
    returns = np.log(bars["close"]).diff().fillna(0)
    scaled = (returns / (returns**2).ewm(span=256).mean() ** 0.5).fillna(0).to_numpy()
    bank = [lfilter([(1 - keep**2) ** 0.5], [1, -keep], scaled) for keep in 0.5 ** (1 / np.array([2, 8, 32, 128]))]
    return np.column_stack([*bank, bars.iloc[:, 5:].to_numpy()])


def ridge(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """The peer: a ridge forecast of the next eight bars' return, with the band that was best in training."""
    x, y = feature_bank(train), np.log(train["close"]).diff(8).to_numpy()[8:]
    weights = np.linalg.solve(x[:-8].T @ x[:-8] + 0.1 * len(y) * np.eye(x.shape[1]), x[:-8].T @ y)
    return sharpe(follow(feature_bank(test) @ weights, best_band(x @ weights, train["close"])), test["close"])


def backtested(agent: bp.Agent, test: pd.DataFrame) -> float:
    frame = agent.backtest(test).frame
    return sharpe(frame["target"].to_numpy(), frame["close"])


def ppo_variants(direct: bp.Agent, train: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    """PPO from scratch, with a small policy on the features that Direct chose; and PPO from what Direct learnt."""
    features, workers = direct.policy.streams["market"].expressions, bp.Workers(envs=256)
    small = bp.FeedForwardPolicy(features, CausalConv(1, filters=8), units=[8], account=["position"])
    settings = {"learning_rate": bp.Schedule(start=3e-3, end=1e-4, steps=2_000_000), "weight_decay": 0.3, "epochs": 2}
    agents = {
        "small ppo": bp.Agent(small, MARKET, bp.PPO(**settings), workers, direct.seed).fit(train, 2e6, progress=False),
        "ppo after": bp.Agent(direct.policy, MARKET, bp.PPO(learning_rate=1e-4)).fit(train, 2e5, progress=False),
    }
    return {name: backtested(agent, test) for name, agent in agents.items()}


def measure(case: Case, seeds: range, ppo: bool = False) -> pd.DataFrame:
    """A row for each seed."""
    test, rows = case.market(TEST, seed=TEST_SEED), []
    best = best_rule(test)
    for seed in seeds:
        train, wall, cpu = case.market(TRAIN, seed=seed).bars, time.perf_counter(), time.process_time()
        agent = bp.Agent(case.policy(), MARKET, bp.Direct(), seed=seed).fit(train, progress=False)
        row = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
        direct = 0.0 if agent.held_out.flat else backtested(agent, test.bars)
        row |= {"best": best, "direct": direct, "ridge": ridge(train, test.bars)}
        row |= ppo_variants(agent, train, test.bars) if ppo else {}
        rows.append(row | {"t": agent.held_out.t, "gross_t": agent.held_out.gross_t, "flat": agent.held_out.flat})
    return pd.DataFrame(rows, seeds)


def describe(name: str, found: pd.DataFrame) -> str:
    best, speed = found["best"].iloc[0], f"{found['seconds'].max():.0f} s ({found['cpu_seconds'].max():.0f} s of CPU)"

    def share(learner: str) -> str:
        if not best:
            return f"ratio {found[learner].median():.2f}"
        return f"{found[learner].median() / best:.0%} (worst {found[learner].min() / best:.0%})"

    return (
        f"{name:13} best rule {best:4.2f}   Direct {share('direct'):18} ridge {share('ridge'):18} "
        f"flat {found['flat'].sum()}/{len(found)}   t {found['t'].min():.1f} to {found['t'].max():.1f}   "
        f"before costs to {found['gross_t'].max():.1f}   slowest fit {speed}"
    ) + "".join(f"   {learner} {share(learner)}" for learner in found if "ppo" in learner)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, default=5, help='how many; "nothing" has four times as many')
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--ppo", action="store_true", help="also train PPO, from scratch and from Direct")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "On held-out blocks", bp.BtprepWarning)
    for name in options.names:
        seeds = range(options.first_seed, options.first_seed + options.seeds * (4 if name == "nothing" else 1))
        print(describe(name, measure(CASES[name], seeds, options.ppo)), flush=True)


if __name__ == "__main__":
    main()
