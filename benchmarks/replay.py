"""Sampling beside a Python loop and a plain copy, and random streams beside one locked generator.

python benchmarks/replay.py [drawing] [streams]
"""

import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from btprep._runtime.randomness import Purpose, rng_for
from btprep.replay import Prioritised, RewardBalanced, SequenceReplay, Uniform

BATCH, LENGTH, ENVS = 256, 80, 16


def seconds_each(calls: dict[str, Callable[[], object]], repeats: int, clock=time.process_time) -> dict[str, float]:
    """Medians over turns, in each of which every call runs `repeats` times."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(11):
        for name, call in calls.items():
            began = clock()
            for _ in range(repeats):
                call()
            times[name].append((clock() - began) / repeats)
    return {name: statistics.median(values) for name, values in times.items()}


def draw_times(floats: int, capacity: int, repeats: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    steps = rng.random((ENVS, capacity, floats), np.float32)
    block = steps.reshape(-1, floats)[: BATCH * LENGTH]
    plain, rewarded = SequenceReplay(capacity, ENVS), SequenceReplay(capacity, ENVS)
    for count in (capacity // 2, capacity):  # so that some sequences wrap round the ring
        plain.add({"x": steps[:, :count]})
        rewarded.add({"x": steps[:, :count], "reward": steps[:, :count, 0] > 0.99})

    def loop() -> np.ndarray:
        envs, firsts = rng.integers(ENVS, size=BATCH), rng.integers(capacity - LENGTH, size=BATCH)
        return np.stack([steps[env, first : first + LENGTH] for env, first in zip(envs, firsts, strict=True)])

    calls = {"loop": loop, "copy": block.copy}
    for replay, sampler in ((plain, Uniform()), (plain, Prioritised()), (rewarded, RewardBalanced())):
        calls[type(sampler).__name__] = lambda r=replay, s=sampler: r.sample(BATCH, LENGTH, rng, sampler=s)
    return seconds_each(calls, repeats)


def drawing() -> None:
    print(f"Drawing {BATCH} sequences of {LENGTH} steps. Goals: 3 times the loop's speed at 8; 1.25 copies at 1,024.")
    for floats, capacity, repeats in ((8, 4096, 100), (1024, 2048, 2)):
        times = draw_times(floats, capacity, repeats)
        loop, copy = times.pop("loop"), times.pop("copy")
        for name, seconds in times.items():
            print(
                f"  {floats:5,} floats, {name:15} {seconds * 1e6:7,.0f} us: {loop / seconds:4.1f} times as fast as a "
                f"Python loop, and {seconds / copy:.2f} times one contiguous copy"
            )


def streams() -> None:
    shared, lock = np.random.default_rng(0), threading.Lock()

    def own(env: int, step: int, size: int) -> None:
        rng_for(0, Purpose.ACTING, env, step).gumbel(size=size)

    def locked(env: int, step: int, size: int) -> None:
        with lock:
            shared.gumbel(size=size)

    def collect(draw: Callable[[int, int, int], None], size: int, threads: int) -> None:
        rollouts = 200_000 // (size + 2000)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda env: [draw(env, step, size) for step in range(rollouts)], range(ENVS)))

    print("A new stream for each environment and rollout, against one locked generator:")
    for size in (64 * 3, 20_000):
        for threads in (1, 2, 4):
            calls = {draw.__name__: lambda d=draw, n=size, t=threads: collect(d, n, t) for draw in (own, locked)}
            times = seconds_each(calls, 1, time.perf_counter)
            print(
                f"  {size:6,} numbers a rollout, {threads} threads: {times['locked'] / times['own']:.2f} times as fast"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (drawing, streams)}
    for name in sys.argv[1:] or parts:
        parts[name]()
