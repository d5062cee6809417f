"""How much of a faint edge `Direct` finds after fees, beside a ridge regression.

    python benchmarks/faint_edges.py [--seeds 5] [--first-seed 0] [--deep] [--no-linear-path] [--ppo] [NAME ...]

Each learner is given a market's first bars and the fee. Its score is its net Sharpe ratio on the bars that follow, as a
fraction of the best rule's, which knows the true expected return. Direct's positions come from its backtest.
It has its default policy, or with --deep a small convolution and LSTM on raw channels.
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
from networks.asset_attention import AssetAttention

BANDS = np.linspace(0, 1.5, 16)  # as multiples of the aim's spread


class Case(NamedTuple):
    market: Callable[..., bp.synthetic.Planted]
    policy: Callable[[], bp.Policy | None] = lambda: None
    train: int = 50_000
    test: int = 200_000  # long, so that a score measures a strategy and not its luck
    fee: float = 0.0005
    settings: dict = {}  # of the market  # noqa: RUF012
    powers: tuple[int, ...] = (0,)  # of the volatility, by which the best rule may divide its aim


def convolutions() -> bp.Policy:
    return bp.FeedForwardPolicy(["volscale(log_returns(close), 256)"], CausalConv(16, 16), units=[16], account=[])


def deep_policy(name: str, linear_path: bool = True) -> bp.Policy:
    """Return a policy whose network reads the default raw channels. For `chain` it attends across the assets."""
    if name == "chain":
        across = {"cross_asset": AssetAttention(), "embed": {"symbol": 8}}
        return bp.FeedForwardPolicy(encoder="none", units=[16], linear_path=linear_path, **across)
    return bp.RecurrentPolicy(encoder=CausalConv(16, 16), units=[16], linear_path=linear_path)


def average_of_flow(learn: bool) -> bp.Policy:
    period = "4, learn=True, max_period=100" if learn else "4"
    return bp.SparsePolicy([f"ema(flow, {period}) * 4"])


synthetic = bp.synthetic
pattern = partial(Case, train=40_000, test=100_000, fee=0.0002, powers=(0, 1, 2, 3))
portfolio = partial(pattern, train=3_000, test=6_000, settings={"portfolio": True})
CASES = {
    "trend": Case(synthetic.trend),
    "reversal": Case(synthetic.reversal),
    "factor": Case(synthetic.factor),
    "regime": Case(synthetic.regime),
    "nothing": Case(synthetic.nothing, test=20_000),
    "zigzag": Case(synthetic.zigzag),
    "zigzag-conv": Case(synthetic.zigzag, convolutions),
    "flow": Case(synthetic.order_flow),
    "flow-fixed": Case(synthetic.order_flow, partial(average_of_flow, learn=False)),
    "flow-learned": Case(synthetic.order_flow, partial(average_of_flow, learn=True)),
    **{
        name: pattern(getattr(synthetic, name))
        for name in ("interaction", "threshold", "candle", "time_of_day", "flip", "decay", "drift")
    },
    "lead_lag": pattern(synthetic.lead_lag, settings={"symbols": ["follower"]}),
    "chain": portfolio(synthetic.chain, train=5_000, test=5_000),
    "shared": portfolio(synthetic.shared),
    "nothing-shared": portfolio(partial(synthetic.shared, strength=0, correlation=0.4), test=1_000),
}


def sharpe(positions: np.ndarray, closes: pd.DataFrame, fee: float) -> np.ndarray:
    """The yearly net Sharpe ratio of holding `positions[n]` from close n to the next: [..., N, A] -> [...]."""
    traded = np.abs(np.diff(positions, axis=-2, prepend=0))
    net = (positions[..., :-1, :] * closes.pct_change().to_numpy()[1:] - fee * traded[..., :-1, :]).sum(axis=-1)
    a_year = len(closes) / ((closes.index[-1] - closes.index[0]) / pd.Timedelta(days=365.25))
    return net.mean(axis=-1) / np.maximum(net.std(axis=-1), 1e-300) * a_year**0.5


def follow(aim: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Positions that trade only as far as the edge of a band around the aim: [N, A] and [K, A] -> [K, N, A]."""
    held, lows, highs = np.zeros(bands.shape), aim[:, None] - bands, aim[:, None] + bands
    for low, high in zip(lows, highs, strict=True):
        held = np.minimum(np.maximum(held, low), high, out=low)
    return lows.swapaxes(0, 1)


def with_best_band(aim: np.ndarray, closes: pd.DataFrame, fee: float) -> tuple[float, np.ndarray]:
    bands = np.outer(BANDS, np.sqrt((aim**2).mean(axis=0)))
    ratios = sharpe(follow(aim, bands), closes, fee)
    return float(ratios.max()), bands[ratios.argmax(), None]


def volatility(closes: pd.DataFrame) -> np.ndarray:
    return (np.log(closes).diff() ** 2).ewm(span=128).mean().bfill().to_numpy() ** 0.5


def best_rule(case: Case, expected: np.ndarray, closes: pd.DataFrame) -> float:
    """The yardstick: a position in proportion to the true expected return, with the band that is best on the test."""
    aims = (expected / volatility(closes) ** power for power in case.powers if expected.any())
    return max((with_best_band(aim, closes, case.fee)[0] for aim in aims), default=0.0)


def ridge(case: Case, frames: list[pd.DataFrame], closes: pd.DataFrame) -> float:
    """The peer: a ridge forecast of the next eight bars' return, with the band that was best in training.

    It reads what a practitioner would start with: returns over four horizons, and the extra columns.
    """
    risk, end = volatility(closes), case.train
    scaled = np.nan_to_num(np.log(closes).diff().to_numpy() / risk)
    keeps = 0.5 ** (1 / np.array([2, 8, 32, 128]))
    bank = np.stack([lfilter([(1 - keep**2) ** 0.5], [1, -keep], scaled, axis=0) for keep in keeps], axis=-1)
    x = np.concatenate([bank, np.stack([frame.iloc[:, 5:] for frame in frames], axis=1)], axis=-1)
    known, y = (
        x[: end - 8].reshape(-1, x.shape[2]),
        (np.log(closes).diff(8).to_numpy()[8:end] / risk[: end - 8]).ravel(),
    )
    aim = x @ np.linalg.solve(known.T @ known + 0.1 * len(y) * np.eye(x.shape[2]), known.T @ y)
    aim = aim / risk if len(case.powers) > 1 else aim
    band = with_best_band(aim[:end], closes[:end], case.fee)[1]
    return float(sharpe(follow(aim[end:], band), closes[end:], case.fee)[0])


def backtested(agent: bp.Agent, test: object, history: object, closes: pd.DataFrame, fee: float) -> float:
    found = agent.backtest(test, history)
    frame = (next(iter(found.values())) if isinstance(found, dict) else found).frame
    return float(sharpe(frame.filter(regex="^target").to_numpy(), closes, fee))


def ppo_variants(direct: bp.Agent, train: pd.DataFrame) -> dict[str, bp.Agent]:
    """PPO from scratch, with a small policy on the features that Direct chose; and PPO from what Direct learnt."""
    features, workers, market = direct.policy.streams["market"].expressions, bp.Workers(envs=256), direct.market
    small = bp.FeedForwardPolicy(features, CausalConv(1, filters=8), units=[8], account=["position"])
    settings = {"learning_rate": bp.Schedule(start=3e-3, end=1e-4, steps=2_000_000), "weight_decay": 0.3, "epochs": 2}
    return {
        "small ppo": bp.Agent(small, market, bp.PPO(**settings), workers, direct.seed).fit(train, 2e6, progress=False),
        "ppo after": bp.Agent(direct.policy, market, bp.PPO(learning_rate=1e-4)).fit(train, 2e5, progress=False),
    }


def measure(case: Case, seeds: range, ppo: bool = False) -> pd.DataFrame:
    """A row for each seed."""
    market, rows = bp.Market(fee=case.fee, ruin=0, **case.settings), []
    for seed in seeds:
        bars, expected = case.market(case.train + case.test, seed=seed)
        frames = [bars[symbol] for symbol in market.symbols or bars] if isinstance(bars, dict) else [bars]
        closes = pd.concat([frame["close"] for frame in frames], axis=1)
        train, test = bp.split(bars, closes.index[case.train])
        later, wall, cpu = closes[case.train :], time.perf_counter(), time.process_time()
        agent = bp.Agent(case.policy(), market, bp.Direct(), seed=seed).fit(train, progress=False)
        row = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
        row["best"] = best_rule(case, pd.DataFrame(expected).to_numpy()[case.train :], later)
        row["direct"] = 0.0 if agent.held_out.flat else backtested(agent, test, train, later, case.fee)
        row["ridge"] = ridge(case, frames, closes)
        for name, other in ppo_variants(agent, train).items() if ppo else ():
            row[name] = backtested(other, test, train, later, case.fee)
        rows.append(row | {"t": agent.held_out.t, "flat": agent.held_out.flat, "network": agent.held_out.network})
    return pd.DataFrame(rows, seeds)


def describe(name: str, found: pd.DataFrame) -> str:
    best, speed = found["best"], f"{found['seconds'].median():.0f} s ({found['cpu_seconds'].median():.0f} s of CPU)"

    def fraction(learner: str) -> str:
        if not best.all():
            return f"ratio {found[learner].median():.2f}"
        return f"{(found[learner] / best).median():.0%} (worst {(found[learner] / best).min():.0%})"

    return (
        f"{name:14} best rule {best.median():4.2f}   Direct {fraction('direct'):18} ridge {fraction('ridge'):18} "
        f"flat {found['flat'].sum()}/{len(found)}   t {found['t'].min():.1f} to {found['t'].max():.1f}   fit {speed}"
        f"   network used {found['network'].eq(True).sum()}"
    ) + "".join(f"   {learner} {fraction(learner)}" for learner in found if "ppo" in learner)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, default=5, help="how many; a market with no edge has four times as many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--ppo", action="store_true", help="also train PPO, from scratch and from Direct")
    parser.add_argument("--deep", action="store_true", help="train a deep policy in place of the sparse one")
    parser.add_argument("--no-linear-path", action="store_true", help="leave the deep policy only its network")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "On held-out blocks", bp.BtprepWarning)
    for name in options.names:
        seeds = range(options.first_seed, options.first_seed + options.seeds * (4 if "nothing" in name else 1))
        deep = CASES[name]._replace(policy=partial(deep_policy, name, not options.no_linear_path))
        print(describe(name, measure(deep if options.deep else CASES[name], seeds, options.ppo)), flush=True)


if __name__ == "__main__":
    main()
