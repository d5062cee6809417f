"""What worker threads gain, and what sampling costs DQN. Each figure is a ratio within one run.

python benchmarks/workers.py
"""

import statistics
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import btprep as bp
from btprep import timers
from btprep.learning.workers.actor import ActorSpec, BarActor
from btprep.learning.workers.pool import ActorPool, split_envs

BARS = bp.synthetic.autocorrelated(50_000)
UNROLL, PAIRS = 64, 7


def report(what: str, baseline: Callable[[], float], other: Callable[[], float]) -> None:
    """Each function returns its seconds. Their first calls compile."""
    ratios = [baseline() / other() for _ in range(PAIRS + 1)][1:]
    print(f"{what}: {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def collecting(envs: int) -> None:
    agent = bp.Agent(algorithm=bp.PPO()).fit(BARS, 0)
    backend, noise = agent._state.prepare(BARS).work, agent._state.current_trainer().learner.noise
    actor = BarActor(
        backend.rollout, backend.source.cache, ActorSpec([], UNROLL, 0, noise, nullcontext, threading.Event())
    )

    def seconds(threads: int) -> float:
        with ActorPool(actor, split_envs(envs, threads), threading.Event()) as pool:
            ends = [time.perf_counter() for _ in pool.rounds(backend.new_envs(envs), range(16))]
        return ends[-1] - ends[0]

    report(f"collecting from {envs} environments, two threads against one", partial(seconds, 1), partial(seconds, 2))


def overlapping() -> None:
    def seconds(agent: bp.Agent) -> float:
        ends: list[float] = []
        agent.fit(BARS, 30_000, callbacks=[lambda _: ends.append(time.perf_counter())], progress=False)
        return ends[-1] - ends[0]

    agents = [bp.Agent(algorithm=bp.VTrace(), workers=bp.Workers(asynchronous=on)) for on in (False, True)]
    report("training with V-trace, asynchronous against synchronous", *(partial(seconds, agent) for agent in agents))


def sampling() -> None:
    agent = bp.Agent(algorithm=bp.DQN())
    agent.fit(BARS, agent.algorithm.replay_steps, progress=False)  # compiles, and fills the replay
    with timers.record() as recording:
        agent.fit(BARS, 50_000, progress=False)
    summary = recording.summary()
    for stage in ("sampling", "storing"):
        seconds = sum(node["total"] for path, node in timers.walk(summary["timers"]) if path[-1] == stage)
        print(f"DQN with a full replay: {stage} takes {seconds / summary['seconds']:.1%} of training", flush=True)


if __name__ == "__main__":
    collecting(envs=64)
    collecting(envs=256)
    overlapping()
    sampling()
