"""The seconds from a command to its result, the first time and then with what that left in the cache.

    python benchmarks/starting.py [learning] [commands] [features]

learning: from starting Python to an agent that has 80% of a planted edge, with the judging off the clock.
commands: `predict` with one new bar and with none, and `backtest`, beside importing TensorFlow.
features: the first live step of an agent with many features, and the process's peak of memory.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import btprep as bp

CORRELATION, ENOUGH, MOST_STEPS, ROUNDS = -0.3, 0.8, {"strong": 300_000, "faint": 2_000_000}, 5


def planted(edge: str) -> tuple[bp.Market, object, Callable[[bp.Agent], float]]:
    """The market, the bars to train on, and what tells an agent's share of the best rule's result on other bars."""
    if edge == "faint":
        import faint_edges as faint

        case = faint.CASES["trend"]
        bars, expected = case.market(case.train + case.test)
        train, test = bars[: case.train], bars[case.train :]
        closes = test[["close"]]
        best = faint.best_rule(case, expected.to_numpy()[case.train :, None], closes)
        market = bp.Market(fee=case.fee, ruin=0)
        return market, train, lambda agent: faint.backtested(agent, test, train, closes, case.fee) / best
    train, test = bp.split(bp.synthetic.autocorrelated(70_000, correlation=CORRELATION), test=2 / 7)
    returns = np.log(test.close).diff()
    best = (np.sign(CORRELATION * returns.shift()) * returns).sum()
    return bp.Market(fee=0), train, lambda agent: np.log1p(agent.backtest(test, history=train).total_return) / best


def learn(began: str, learner: str, edge: str) -> None:
    market, train, share_of = planted(edge)
    agent, judging, rounds = bp.Agent(market=market, algorithm=getattr(bp, learner)()), 0.0, 0

    def judge(progress: bp.Progress | None = None) -> None:
        nonlocal judging, rounds
        paused, rounds = time.time(), rounds + 1
        if progress and edge == "faint" and rounds % 100:
            return
        if (share := share_of(agent)) >= ENOUGH or not progress:
            sys.exit(print(f"{share:.0%} of the edge after {paused - float(began) - judging:.1f} s"))
        judging += time.time() - paused

    if learner == "Direct":
        agent.fit(train, progress=False)
    else:
        agent.fit(train, MOST_STEPS[edge], callbacks=[judge], progress=False)
    judge()


def first_step(count: str) -> None:
    kinds = "zscore(close, {})", "rsi(close, {}) / 50 - 1", "(close - ema(close, {})) / atr(64)", "returns(close, {})"
    features = [kinds[n % 4].format(5 + n // 4) for n in range(int(count))]
    agent, bars = bp.Agent(bp.RecurrentPolicy(features), algorithm=bp.PPO()), bp.synthetic.random_walk(500)
    agent.fit(bars, 0, progress=False)
    began = time.perf_counter()
    agent.live().step(next(bars.itertuples()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.perf_counter() - began:.1f} s and {peak:.1f} GB")


def seconds(folder: str, *arguments: str) -> float:
    began, variables = time.perf_counter(), os.environ | {"BTPREP_CACHE": str(Path(folder, "cache"))}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    print(done.stdout if "--child" in arguments else "", end="", flush=True)
    return time.perf_counter() - began


def learning() -> None:
    for edge in MOST_STEPS:
        for learner in ("PPO", "Direct"):
            with tempfile.TemporaryDirectory() as folder:
                for when in ("first", "again"):
                    print(f"{learner} on a {edge} edge, {when}: ", end="")
                    seconds(folder, __file__, "--child", "learn", str(time.time()), learner, edge)


def commands() -> None:
    bars, predict = bp.synthetic.autocorrelated(5_000), "-m btprep predict run bars.csv --state state --skip-seen"
    jobs = {
        "importing TensorFlow": ["-c", "import tensorflow"],
        "predict, with a new bar": predict.split(),
        "predict, with none": predict.split(),
        "backtest": ["-m", "btprep", "backtest", "run", "bars.csv"],
    }
    with tempfile.TemporaryDirectory() as folder:
        bp.Agent(algorithm=bp.PPO()).fit(bars[:4_000], 10_000, progress=False).save(Path(folder, "run"))
        rows = []
        for left in range(ROUNDS + 1, 0, -1):
            bars[:-left].to_csv(Path(folder, "bars.csv"))
            rows.append([seconds(folder, *arguments) for arguments in jobs.values()])
    later = np.array(rows[1:])
    for name, taken, ratio in zip(jobs, np.median(later, 0), np.median(later / later[:, :1], 0), strict=True):
        print(f"{name}: {taken:.1f} s, {ratio:.2f} times the import")


def features() -> None:
    for count in (50, 200):
        with tempfile.TemporaryDirectory() as folder:
            for when in ("first", "again"):
                print(f"The first live step with {count} features, {when}: ", end="")
                seconds(folder, __file__, "--child", "first_step", str(count))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        for part in sys.argv[1:] or ["learning", "commands", "features"]:
            globals()[part]()
