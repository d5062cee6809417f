"""Portfolios of many assets: how time and memory grow, and how much of a faint relative edge `Direct` finds.

    python benchmarks/assets.py scale [--assets 50 500] [--jobs rule direct]
    python benchmarks/assets.py edge [--seeds 5] [--first-seed 0]

`scale` runs each job in a process of its own, on `BARS` daily bars. A fifth of the assets list late, and each lacks one
bar in a hundred. `edge` gives Direct's net Sharpe ratio on other bars, as a share of the best rule's, which knows the
true expected returns.
"""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd

import btprep as bp

BARS, TEST_BARS, TEST_SEED, FEE = 5_000, 30_000, 1000, 0.0005
RULE = "-ema(cs_rank(returns(close, 5)), 10)"


def market() -> bp.Market:
    return bp.Market(portfolio=True, continuous=True, neutral=True, fee=FEE, ruin=0)


def ragged(assets: int) -> dict[str, pd.DataFrame]:
    """The edge is thinned as the assets grow in number, so that the portfolio's stays as faint."""
    rng, bars = np.random.default_rng(0), bp.synthetic.relative_value(BARS, assets=assets, strength=0.13 / assets**0.5)
    listed = {symbol: x[rng.integers(BARS // 2) * (rng.random() < 0.2) :] for symbol, x in bars.bars.items()}
    return {symbol: x[rng.random(len(x)) > 0.01] for symbol, x in listed.items()}


def peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def timed(job: str, assets: int) -> str:
    agent = bp.Agent(bp.Rule(RULE), market()) if job == "rule" else bp.Agent(None, market(), bp.Direct())
    idle, bars = peak_memory(), ragged(assets)
    wall, cpu = time.perf_counter(), time.process_time()
    if job == "rule":
        found = f"{len(agent.backtest(bars).trades):,} trades"
    else:
        found = f"{len(agent.fit(bars, progress=False).learning_curve)} rounds, held-out t {agent.held_out.t:.1f}"
    return (
        f"{job:6} {assets:4} assets   {time.perf_counter() - wall:5.1f} s ({time.process_time() - cpu:.1f} s of CPU)   "
        f"peak {peak_memory():.2f} GB ({idle:.2f} before the bars)   {found}"
    )


def sharpe(weights: np.ndarray, closes: pd.DataFrame) -> float:
    """The yearly net Sharpe ratio of holding `weights[n]` from close n to the next."""
    costs = FEE * np.abs(np.diff(weights, axis=0, prepend=0))[:-1]
    net = (weights[:-1] * closes.pct_change().to_numpy()[1:] - costs).sum(axis=1)
    return float(net.mean() / net.std() * 261**0.5) if net.std() else 0.0


def best_rule(expected: pd.DataFrame, closes: pd.DataFrame) -> float:
    """The yardstick: neutral weights in proportion to the true expected returns, with the band that is best."""
    aim = expected.to_numpy()
    bands = aim.std() * np.linspace(0, 1.5, 16)[:, None]
    held = np.zeros((len(aim), len(bands), aim.shape[1]))
    for row, wanted in enumerate(aim):
        held[row] = np.clip(held[row - 1], wanted - bands, wanted + bands)
    return max(sharpe(x - x.mean(axis=1, keepdims=True), closes) for x in held.swapaxes(0, 1))


def edge(seeds: range, **settings: float) -> None:
    test, expected = bp.synthetic.relative_value(TEST_BARS, seed=TEST_SEED, **settings)
    closes = pd.DataFrame({symbol: x["close"] for symbol, x in test.items()})
    best, shares = best_rule(expected, closes), []
    for seed in seeds:
        train, wall, cpu = bp.synthetic.relative_value(BARS, seed=seed, **settings), time.time(), time.process_time()
        agent = bp.Agent(None, market(), bp.Direct(), seed=seed).fit(train.bars, progress=False)
        speed = f"{time.time() - wall:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
        targets = agent.backtest(test).frame.filter(regex="^target")
        shares.append(sharpe(targets.to_numpy(), closes.loc[targets.index]) / best)
        print(f"seed {seed}: {shares[-1]:.0%}, held-out t {agent.held_out.t:.1f}, fit in {speed}", flush=True)
    print(f"best rule {best:.2f}, Direct {np.median(shares):.0%} (worst {min(shares):.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["scale", "edge"], help="scale, edge or both")
    parser.add_argument("--assets", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--jobs", nargs="+", default=["rule", "direct"], choices=["rule", "direct"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "On held-out blocks", bp.BtprepWarning)
    if "scale" in options.parts:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            for job, assets in ((job, assets) for job in options.jobs for assets in options.assets):
                print(pool.submit(timed, job, assets).result(), flush=True)
    if "edge" in options.parts:
        edge(range(options.first_seed, options.first_seed + options.seeds))


if __name__ == "__main__":
    main()
