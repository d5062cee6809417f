import numpy as np
import pandas as pd
import pytest

from btprep import DataError, Market
from btprep.market.episodes import EpisodeStarts

DAYS = pd.bdate_range("2024-01-01", periods=20)


def drawn(starts, count=2000):
    rng = np.random.default_rng(0)
    return np.array([starts.choose(rng, env=0, last=0) for _ in range(count)])


def test_an_episode_stays_within_one_instrument_after_its_warm_up():
    starts = EpisodeStarts(Market(), DAYS[:10].append(DAYS[:10]), [range(2, 10), range(15, 20)], length=3)
    assert set(drawn(starts)) == {2, 3, 4, 5, 6, 15, 16}


def test_no_episode_crosses_a_gap_longer_than_the_limit():
    assert set(drawn(EpisodeStarts(Market(max_gap="2D"), DAYS, [range(20)], length=3))) == {0, 1, 5, 6, 10, 11, 15, 16}
    assert set(drawn(EpisodeStarts(Market(max_gap="3D"), DAYS, [range(20)], length=3))) == set(range(17))
    with pytest.raises(DataError, match=r"6 bars in a row.*max_gap='2D'"):
        EpisodeStarts(Market(max_gap="2D"), DAYS, [range(20)], length=5)
    with pytest.raises(DataError, match="max_gap='6h' is shorter than one bar"):
        EpisodeStarts(Market(max_gap="6h"), DAYS, [range(20)], length=3)


def test_ordered_episodes_begin_spread_out_and_go_on_from_where_they_ended():
    starts, rng = EpisodeStarts(Market(episodes="ordered", max_gap="2D"), DAYS, [range(20)], 3), None
    assert [starts.choose(rng, env, last=0) for env in range(4)] == [0, 10, 1, 15]
    assert [starts.choose(rng, 0, last) for last in (1, 3, 16, 19)] == [1, 5, 16, 0]


def test_recent_bars_are_drawn_twice_as_often_as_those_a_quarter_of_the_time_earlier():
    times = pd.date_range("2024", periods=401)
    counts = np.bincount(drawn(EpisodeStarts(Market(episodes="recent"), times, [range(401)], 1), 15_000) // 100)
    np.testing.assert_allclose(counts, [1000, 2000, 4000, 8000], rtol=0.1)
