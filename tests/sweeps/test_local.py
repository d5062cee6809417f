"""Worker processes, on fake agents."""

import os
import signal

import pytest

import btprep as bp
from btprep._runtime.interrupts import uninterrupted
from btprep.sweeps import pools
from tests.sweeps.fakes import BARS, Follower
from tests.sweeps.processes import assert_ctrl_c_is_clean, processes_of, stalled_sweep, wait_until


def test_ctrl_c_leaves_no_process_and_loses_no_finished_trial(tmp_path):
    assert_ctrl_c_is_clean(tmp_path)


@pytest.mark.slow
def test_workers_end_when_the_sweep_is_killed(tmp_path):
    with stalled_sweep(tmp_path) as process:
        assert len(processes_of(tmp_path)) == 3
        process.kill()
        process.wait()
        wait_until(lambda: not processes_of(tmp_path))


@pytest.mark.usefixtures("no_charts")
def test_a_worker_that_dies_costs_only_its_own_trial(tmp_path, capfd):
    def make(seed):
        print("chatter")
        return os._exit(9) if seed == 1 else Follower(seed)

    with pytest.warns(bp.BtprepWarning, match="1 of 3 trials failed.* status 9"):
        result = bp.sweep(BARS, make, folds=1, seeds=3, jobs=1, out=tmp_path)
    assert list(result.results) == [0, 2]
    printed = capfd.readouterr()
    assert (printed.out, "chatter" in printed.err, "3/3 trials, 1 failed" in printed.err) == ("", True, True)


def pid(_):
    return os.getpid()


def test_a_worker_is_reused_until_it_has_grown_too_much(monkeypatch):
    with pools.LocalPool(None, jobs=1) as pool:
        first = [pool.submit(pid).result() for _ in range(2)]
        monkeypatch.setattr(pools, "MAX_GROWTH", -(10**12))
        later = [pool.submit(pid).result() for _ in range(2)]
    assert first[0] == first[1] == later[0] != later[1]


def test_ctrl_c_waits_for_an_uninterrupted_block():
    def block():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            reached.append(True)

    reached = []
    with pytest.raises(KeyboardInterrupt):
        block()
    assert reached
