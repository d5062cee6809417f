import json
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from btprep import timers
from btprep.timers import timer


@pytest.fixture
def wait(monkeypatch):
    """Moves a fake clock, of which each thread has its own."""
    clock = threading.local()
    monkeypatch.setattr(timers, "perf_counter", lambda: getattr(clock, "now", 1.0))

    def wait(seconds):
        clock.now = timers.perf_counter() + seconds

    return wait


def rows(recording, *keys):
    tree = recording.summary()["timers"]
    return {"/".join(path): tuple(node[key] for key in keys) for path, node in timers.walk(tree)}


def run_on_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def test_self_time_leaves_out_inner_timers(wait):
    @timer("inner")
    def inner():
        wait(2)
        return "result"

    with timers.record() as recording:
        with timer("outer"):
            wait(1)
            assert inner() == inner() == "result"
        inner()
    wait(100)
    assert rows(recording, "total", "self", "count", "parallel") == {
        "outer": (5, 1, 1, False),
        "outer/inner": (4, 4, 2, False),
        "inner": (2, 2, 1, False),
    }
    assert json.loads(json.dumps(recording.summary()))["seconds"] == 7


@pytest.mark.parametrize("carried", [True, False])
def test_four_threads_merge_with_exact_counts(wait, carried):
    together = threading.Barrier(4)

    @timer("work")
    def work():
        together.wait()
        for _ in range(5000):
            with timer("step"):
                wait(1)
            timers.gauge("level", 2)

    with timers.record() as recording, timer("round"):
        wait(3)
        run_on_threads(*[timers.carry(work) if carried else work] * 4)
    under = "round/" if carried else ""
    assert rows(recording, "total", "self", "count", "parallel") == {
        "round": (3, 3, 1, False),
        f"{under}work": (20_000, 0, 4, True),
        f"{under}work/step": (20_000, 20_000, 20_000, True),
    }
    assert recording.summary()["gauges"]["level"]["count"] == 20_000


def test_a_carried_function_that_stays_at_home_is_not_parallel(wait):
    with timers.record() as recording, timer("round"):
        timers.carry(timer("work")(wait))(2)
    assert rows(recording, "self", "parallel") == {"round": (0, False), "round/work": (2, False)}


def test_recordings_on_two_threads_keep_apart_and_ignore_a_third():
    together = threading.Barrier(3)

    def step():
        together.wait()
        with timer("step"):
            together.wait()
        together.wait()

    def fit(name):
        with timers.record(all_threads=False) as recording, timer(name):
            run_on_threads(timers.carry(step))
        return rows(recording, "count")

    first, second, _ = run_on_threads(lambda: fit("a"), lambda: fit("b"), step)
    assert (first, second) == ({"a": (1,), "a/step": (1,)}, {"b": (1,), "b/step": (1,)})


def test_an_outer_recording_gets_an_inner_ones_timers(wait):
    with timers.record() as outer, timer("fit"), timers.record() as inner, timer("round"):
        wait(2)
    assert rows(inner, "self") == {"round": (2,)}
    assert rows(outer, "self", "parallel") == {"fit": (0, False), "fit/round": (2, False)}


def test_a_worker_processes_summary_is_merged():
    code = "from btprep.timers import *\nwith record() as r, timer('step'): gauge('level', 4)\n"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        summary = pool.submit(eval, f"exec({code!r}, globals()) or r.summary()", {}).result()
    with timers.record() as recording, timer("act"):
        timers.gauge("level", 1)
        timers.merge(summary)
        timers.merge(summary)
    assert rows(recording, "count", "parallel") == {"act": (1, False), "act/step": (2, True)}
    assert recording.summary()["gauges"] == {"level": {"last": 4, "mean": 3, "min": 1, "max": 4, "count": 3}}


def test_an_error_closes_its_timers():
    with timers.record() as recording:
        with pytest.raises(KeyError), timer("a"), timer("b"):
            raise KeyError
        with timer("c"):
            pass
    assert rows(recording, "count") == {"a": (1,), "a/b": (1,), "c": (1,)}


def test_a_summary_can_be_taken_midway_and_is_strict_json():
    with timers.record() as recording, timer("open"):
        with timer("done"):
            timers.gauge("level", float("nan"))
        assert rows(recording, "count") == {"open": (0,), "open/done": (1,)}
        json.dumps(recording.summary(), allow_nan=False)


def test_a_decorator_without_a_name_is_refused():
    with pytest.raises(TypeError, match='@timer\\("name"\\)'):
        timer(print)


def test_a_saved_summary_of_format_1_merges_and_is_written_again_as_it_was():
    saved = json.loads((Path(__file__).parent / "samples" / "timers-1.json").read_text())
    with timers.record() as recording:
        timers.merge(saved, parallel=False)
    assert recording.summary() | {"seconds": saved["seconds"]} == saved
