"""What threads and processes gain in collecting from Gymnasium environments. Each figure is a ratio within one run.

python benchmarks/gym_workers.py
"""

import statistics
import time
from collections.abc import Callable

import gymnasium as gym

import btprep as bp

BARS = bp.synthetic.autocorrelated(20_000)
UNROLL, ROUNDS, PAIRS = 32, 4, 3
WAIT_SECONDS = 0.002


class Waiting(gym.Wrapper):
    def step(self, action: int) -> tuple:
        time.sleep(WAIT_SECONDS)
        return super().step(action)


def round_seconds(agent: bp.Agent, make_env: Callable[[], gym.Env]) -> float:
    """Of collecting one round in `fit`. The first is left out, since it starts every episode and may compile."""
    ends: list[float] = []

    def note(_: bp.Progress) -> None:
        ends.append(agent._state.recording.summary()["timers"]["act"]["total"])

    agent.fit(make_env, (ROUNDS + 1) * UNROLL * agent.workers.envs, callbacks=[note], progress=False)
    return (ends[-1] - ends[0]) / ROUNDS


def compare(what: str, make_env: Callable[[], gym.Env], baseline: bp.Workers, other: bp.Workers) -> None:
    agents = [bp.Agent(algorithm=bp.PPO(unroll=UNROLL, epochs=1), workers=workers) for workers in (baseline, other)]
    pairs = [[round_seconds(agent, make_env) for agent in agents] for _ in range(PAIRS)]
    ratios = [before / after for before, after in pairs]
    speed = UNROLL * other.envs / statistics.median(after for _, after in pairs)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{what}: {statistics.median(ratios):.2f} times as fast ({spread}), at {speed:,.0f} steps/s", flush=True)


if __name__ == "__main__":
    compare(
        f"an environment that waits {1000 * WAIT_SECONDS:g} ms a step, four threads against one",
        lambda: Waiting(gym.make("CartPole-v1")),
        bp.Workers(envs=16, threads=1),
        bp.Workers(envs=16, threads=4),
    )
    compare(
        "Backtrader-v0, two processes against two threads",
        lambda: gym.make("btprep/Backtrader-v0", bars=BARS),
        bp.Workers(envs=16, threads=2),
        bp.Workers(envs=16, threads=2, processes=True),
    )
