import mmap
import threading
import time
import tracemalloc

import numpy as np

from btprep import timers
from btprep.profiling.measuring import PeakMemory, usage_of
from btprep.timers import timer

MB = 1_000_000


def test_a_brief_allocation_goes_to_the_innermost_stage_alone():
    with timers.record() as recording, PeakMemory(lambda path: path[-1] if path else "none") as peaks:
        recording.listener = peaks
        peaks.trace()
        with timers.record(), timer("outer"):
            with timer("inner"):
                np.zeros(80 * MB, np.uint8)
            with timer("after"):
                pass
    assert 80 * MB <= peaks.bytes["inner"] < 100 * MB
    assert max(peaks.bytes["outer"], peaks.bytes["after"]) < 20 * MB
    assert not tracemalloc.is_tracing()
    assert "btprep-memory" not in [thread.name for thread in threading.enumerate()]


def test_memory_that_python_does_not_count_is_seen_though_it_is_given_back():
    def work():
        with mmap.mmap(-1, 80 * MB) as block:
            block[::4096] = bytes(len(block[::4096]))
            time.sleep(0.2)
        return "done"

    outcome, cost = usage_of(work)
    assert outcome == "done"
    assert 60 * MB < cost.peak < 100 * MB
