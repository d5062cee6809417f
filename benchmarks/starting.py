"""The seconds from starting Python to the end of the first round, and to an agent that earns 80% of a planted edge.

    python benchmarks/starting.py

The agent is the default one, without fees. The backtests that judge it after each round are off the clock.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import btprep as bp

CORRELATION, ENOUGH, MOST_STEPS = -0.3, 0.8, 300_000


def child(began: float) -> None:
    train, test = bp.split(bp.synthetic.autocorrelated(70_000, correlation=CORRELATION), test=2 / 7)
    agent = bp.Agent(market=bp.Market(fee=0))
    returns = np.log(test.close).diff()
    best = (np.sign(CORRELATION * returns.shift()) * returns).sum()
    seconds, judging = [], 0.0

    def judge(progress: bp.Progress) -> None:
        nonlocal judging
        paused = time.time()
        seconds.append(paused - began - judging)
        if np.log1p(agent.backtest(test, history=train).total_return) >= ENOUGH * best:
            print(f"first round {seconds[0]:.1f} s; {ENOUGH:.0%} at {seconds[-1]:.1f} s, {progress.steps:,} steps")
            sys.exit()
        judging += time.time() - paused

    agent.fit(train, MOST_STEPS, callbacks=[judge], progress=False)
    sys.exit(f"The agent did not reach {ENOUGH:.0%}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cache = {"TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={folder}"}
        for name, variables in [("no cache", {}), ("filling XLA's cache", cache), ("from XLA's cache", cache)]:
            print(f"{name}: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, str(time.time())], check=True, env=os.environ | variables)


if __name__ == "__main__":
    child(float(sys.argv[1])) if sys.argv[1:] else main()
