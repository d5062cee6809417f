"""The threads, on actors that only count."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from btprep import timers
from btprep.learning.workers.pool import ActorPool, ReadWriteLock, split_envs

PATIENCE = 20  # seconds, for what should happen at once


class Counter:
    """Each environment counts its rollouts. `during(share, step)` runs in each."""

    def __init__(self, during=lambda *_: None):
        self.during, self.stopping = during, threading.Event()

    def warm_up(self, envs, indices):
        assert threading.current_thread() is threading.main_thread()

    def act(self, envs, indices, step):
        self.during(indices, step)
        return envs + 1, {"env": np.array(indices), "count": envs, "step": np.full(len(indices), step)}

    def pool(self, threads=2):
        return ActorPool(self, split_envs(4, threads), self.stopping)


def workers_alive():
    return [thread for thread in threading.enumerate() if thread.name.startswith("btprep-worker")]


@pytest.mark.parametrize(("threads", "ahead"), [(1, 0), (3, 0), (4, 2), (9, 64)])
def test_every_round_has_each_environment_once_and_in_order(threads, ahead):
    with Counter(lambda share, step: time.sleep(0.001 * ((share[0] + step) % 3))).pool(threads) as pool:
        rounds = list(pool.rounds(np.zeros(4), range(10, 40, 5), ahead))
    assert [envs.tolist() for envs, _ in rounds] == [[n + 1] * 4 for n in range(6)]
    assert [{name: x.tolist() for name, x in record.items()} for _, record in rounds] == [
        {"env": [0, 1, 2, 3], "count": [n] * 4, "step": [10 + 5 * n] * 4} for n in range(6)
    ]
    assert not workers_alive()


@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_while_a_round_is_learnt_from_actors_go_as_far_ahead_as_allowed_and_no_further(ahead):
    begun = [threading.Event() for _ in range(8)]
    with timers.record() as recording, Counter(lambda _, step: begun[step].set()).pool() as pool:
        for number, _ in enumerate(pool.rounds(np.zeros(4), range(8), ahead)):
            assert all(event.wait(PATIENCE) for event in begun[: number + ahead + 1])
            time.sleep(0.01)
            assert not any(event.is_set() for event in begun[number + ahead + 1 :])
    assert recording.summary()["gauges"]["staleness"]["max"] == ahead


@pytest.mark.parametrize("ahead", [0, 3])
def test_an_error_does_not_wait_for_a_slow_worker_or_for_its_turn(ahead):
    def during(share, step):
        if (share[0], step) == (2, 3):
            raise ZeroDivisionError("planted")
        if (share[0], step) == (0, 3 - ahead):
            stopped.append(actor.stopping.wait(PATIENCE))

    actor, stopped = Counter(during), []
    with pytest.raises(ZeroDivisionError, match="environments 2 to 2"), actor.pool(threads=4) as pool:
        list(pool.rounds(np.zeros(4), range(9), ahead))
    assert False not in stopped
    assert not workers_alive()
    pool.__exit__()  # closing twice is safe


CHILD = """
import sys, numpy
from tests.learning.test_pool import Counter
def during(share, step):
    if step == 1:
        print("slow", flush=True)
        actor.stopping.wait(600)
actor = Counter(during)
with actor.pool(threads=1) as pool:
    for _ in pool.rounds(numpy.zeros(4), range(9), ahead=2):
        if sys.stdin.readline() == "raise\\n":
            raise RuntimeError
"""


@pytest.mark.parametrize(("line", "status"), [("go on\n", -signal.SIGINT), ("raise\n", 1)])
def test_ctrl_c_or_an_error_in_the_main_loop_ends_the_process_during_a_slow_step(line, status, pytestconfig):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", CHILD], text=True, cwd=pytestconfig.rootpath, **pipes) as child:
        try:
            assert child.stdout.readline() == "slow\n"
            print(line, end="", file=child.stdin, flush=True)
            if status < 0:
                child.send_signal(signal.SIGINT)
            assert child.wait(PATIENCE) == status
        finally:
            child.kill()


def test_the_lock_lets_readers_in_together_and_none_while_it_is_shut():
    lock, together, stop, weights, seen = ReadWriteLock(), threading.Barrier(3), threading.Event(), [0, 0], set()

    def read():
        with lock.reading():
            together.wait(PATIENCE)
        while not stop.is_set():
            with lock.reading():
                first = weights[0]
                time.sleep(0.001)
                seen.add((first, weights[1]))

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        together.wait(PATIENCE)
        for version in range(50):
            lock.acquire_write()
            weights[0] = version
            time.sleep(0.001)
            weights[1] = version
            lock.release_write()
            time.sleep(0.001)
    finally:
        stop.set()
        for reader in readers:
            reader.join()
    assert len(seen) > 1
    assert all(first == second for first, second in seen)
