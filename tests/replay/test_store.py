from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from btprep import ConfigError, DataError
from btprep.replay import SequenceReplay


def counting(capacity, steps, **flags):
    """One environment whose steps hold their own number, so that a broken sequence shows."""
    replay = SequenceReplay(capacity, envs=1)
    for step in range(steps):
        replay.add({"n": [[step]], **{name: [[step in at]] for name, at in flags.items()}})
    return replay


def drawn(replay, length, count=400):
    return Counter(map(tuple, replay.sample(count, length, rng=np.random.default_rng(0)).data["n"].tolist()))


def test_no_sequence_joins_the_newest_step_to_the_oldest():
    assert set(drawn(counting(5, 7), 3)) == {(2, 3, 4), (3, 4, 5), (4, 5, 6)}


def test_a_sequence_may_cross_a_start_but_not_a_jump():
    assert set(drawn(counting(5, 7, jump=[5]), 3)) == {(2, 3, 4)}
    assert len(drawn(counting(5, 7, start=[5]), 3)) == 3


@pytest.mark.parametrize("replay", [counting(5, 0), counting(5, 2), counting(2, 9), counting(5, 5, jump=[2, 4])])
def test_having_no_whole_sequence_is_an_error(replay):
    for draw in (lambda: replay.sample(1, 3), lambda: replay.newest(3)):
        with pytest.raises(DataError, match="unbroken sequences of 3"):
            draw()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(capacity=st.integers(1, 9), chunks=st.lists(st.integers(1, 12), min_size=1, max_size=5), data=st.data())
def test_it_draws_exactly_the_sequences_that_a_plain_list_holds(capacity, chunks, data):
    total = sum(chunks)
    jumps = np.isin(np.arange(total), data.draw(st.lists(st.integers(0, total), max_size=3)))
    length, replay = data.draw(st.integers(1, min(capacity, total))), SequenceReplay(capacity, envs=1)
    for steps in np.split(np.arange(total), np.cumsum(chunks)[:-1]):
        replay.add({"n": steps[None], "jump": jumps[steps][None]})
    firsts = range(max(total - capacity, 0), total - length + 1)
    expected = {tuple(range(n, n + length)) for n in firsts if not jumps[n + 1 : n + length].any()}
    if expected:
        assert set(drawn(replay, length)) == expected
    else:
        with pytest.raises(DataError):
            drawn(replay, length)


def test_draws_are_uniform_over_environments_that_hold_different_amounts():
    replay = SequenceReplay(8, envs=2)
    replay.add({"n": [np.arange(8)]}, slice(0, 1))
    replay.add({"n": [np.arange(100, 104)]}, slice(1, 2))
    counts = drawn(replay, 2, count=20_000)
    assert len(counts) == 10
    np.testing.assert_allclose(list(counts.values()), 2000, rtol=0.1)


def test_newest_gives_a_copy_of_each_environments_last_steps():
    replay, x = SequenceReplay(4, envs=3), np.arange(36.0).reshape(3, 6, 2)
    replay.add({"x": x})
    replay.newest(3).data["x"][:] = 0
    np.testing.assert_array_equal(replay.newest(3).data["x"], x[:, 3:])
    assert len(replay) == 12


def test_writers_on_several_threads_tear_no_sequence():
    replay = SequenceReplay(16, envs=4)
    replay.add({"n": np.tile(np.arange(5), (4, 1))})

    def write(env):
        for first in range(5, 1500, 5):
            replay.add({"n": [first + np.arange(5)]}, slice(env, env + 1))

    with ThreadPoolExecutor(4) as pool:
        writing = pool.map(write, range(4))
        samples = [replay.sample(8, 5).data["n"] for _ in range(300)]
        list(writing)
    assert (np.diff(samples) == 1).all()


@pytest.mark.parametrize(
    "record",
    [{}, {"n": [7]}, {"n": [[7], [8]]}, {"m": [[7]]}, {"n": [[7.5]]}, {"n": [[[7, 8]]]}, {"n": [[7]], "m": [[7]]}],
)
def test_a_record_that_does_not_fit_is_refused_and_changes_nothing(record):
    replay = counting(3, 3)
    with pytest.raises(DataError):
        replay.add(record)
    assert set(drawn(replay, 3)) == {(0, 1, 2)}


def test_a_replay_too_large_for_memory_is_refused():
    with pytest.raises(ConfigError, match="GB of memory"):
        SequenceReplay(10**12, envs=64)
    with pytest.raises(ConfigError, match="GB of memory"):
        SequenceReplay(10**7, envs=1).add({"x": np.zeros((1, 1, 10**6))})
