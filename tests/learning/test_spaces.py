import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

import btprep as bp
from btprep.learning.workers.spaces import BarSpaces, FlatSpaces, spaces_of
from tests.helpers import BARS
from tests.learning.gyms import Spaced

NESTED = Dict([("speed", Box(-9, 9, ())), ("gear", Discrete(2, start=5)), ("load", Tuple([MultiBinary(2), Box(0, 9)]))])


@pytest.mark.parametrize(
    ("space", "observation", "row"),
    [
        (Box(-9, 9, (2, 2)), [[1, 2], [3, 4]], {"obs_0": 1, "obs_1": 2, "obs_2": 3, "obs_3": 4}),
        (Box(0, 1e6, (1,), np.float64), [100000.01], {"obs": 100000.01}),
        (Discrete(3), 2, {"obs_0": 0, "obs_1": 0, "obs_2": 1}),
        (MultiDiscrete([2, 2]), np.array([1, 0]), {"obs_0": 0, "obs_1": 1, "obs_2": 1, "obs_3": 0}),
        (Tuple([Box(0, 9), Discrete(2)]), ([7], 0), {"obs_0": 7, "obs_1_0": 1, "obs_1_1": 0}),
        (
            NESTED,
            {"load": ([0, 1], [8]), "gear": 6, "speed": 3},
            {"speed": 3, "gear_0": 0, "gear_1": 1, "load_0_0": 0, "load_0_1": 1, "load_1": 8},
        ),
    ],
)
def test_an_observation_is_a_row_of_named_columns(space, observation, row):
    spaces = spaces_of(Spaced(space))
    assert dict(zip(spaces.columns, spaces.view([observation]).rows.ravel(), strict=True)) == row


def test_plain_features_bring_every_column_near_unit_scale():
    wide = Box(np.float32([-0.5, 10, -np.inf, -3e38, 4]), np.float32([0.25, 30, np.inf, 3e38, 4]))
    spaces = spaces_of(Spaced(Dict({"a b": Discrete(2), "x": wide})))
    frame = pd.DataFrame([[0, 1, -0.5, 25, -99, 9, 4]], pd.to_datetime([0]), spaces.columns, float)
    found = bp.compute_features(frame, spaces.plain_features()).to_numpy()[0]
    np.testing.assert_allclose(found, [0, 1, -1, 0.5, -np.log(100), np.log(10), np.log(5)])


def test_plain_features_of_many_columns_are_one_expression():
    spaces = spaces_of(Spaced(Discrete(500)))
    (expression,) = spaces.plain_features()
    frame = pd.DataFrame(spaces.view([7]).rows[0, 0], pd.to_datetime([0]), spaces.columns)
    assert np.flatnonzero(bp.compute_features(frame, expression)).tolist() == [7]


def test_actions_are_mapped_into_their_space():
    assert spaces_of(Spaced(action_space=Discrete(3, start=-1))).actions(np.array([[0], [2]])) == [-1, 1]
    box = Box(np.float32([[0], [-3]]), np.float32([[0.1], [5]]))
    actions = spaces_of(Spaced(action_space=box)).actions(np.float32([[-1, 0], [7, -2]]))
    np.testing.assert_array_equal(actions, np.float32([[[0], [1]], [[0.1], [-3]]]))
    assert all(map(box.contains, actions))


@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        ({"observation_space": Dict(news=Text(9))}, "hold Text.*TransformObservation"),
        ({"observation_space": Tuple([Sequence(Discrete(2))])}, "hold Sequence"),
        ({"observation_space": Box(0, 255, (210, 160, 3))}, "100,800 numbers, but must have 1 to 4,096"),
        ({"observation_space": Dict(a=Discrete(2), a_1=Box(0, 1))}, "both be the column 'a_1'"),
        ({"action_space": MultiDiscrete([2, 3])}, "MultiDiscrete.*TransformAction"),
        ({"action_space": Box(0, 5, (2,), int)}, "Box of floats"),
        ({"action_space": Box(0, np.inf)}, "finite bounds"),
    ],
)
def test_a_space_that_cannot_be_handled_is_refused(spaces, message):
    with pytest.raises(bp.ConfigError, match=message):
        spaces_of(Spaced(**spaces))


def test_environments_must_keep_to_the_first_ones_spaces():
    spaces = spaces_of(Spaced())
    with pytest.raises(bp.ConfigError, match="alike"):
        spaces.prepare(Spaced(action_space=Discrete(3)))
    with pytest.raises(bp.ConfigError, match="has 3 numbers, but the space"):
        spaces.view([np.ones(3)])


def test_only_raw_bars_count_as_a_market():
    def make(**options):
        return gym.make("btprep/Trading-v0", bars=BARS, window=4, **options)

    assert isinstance(spaces_of(gym.wrappers.TimeLimit(make(), 5)), BarSpaces)
    assert isinstance(spaces_of(gym.wrappers.FlattenObservation(make())), FlatSpaces)
    assert isinstance(spaces_of(gym.wrappers.FrameStackObservation(make(), 2)), FlatSpaces)
    assert isinstance(spaces_of(make(features=["diff(log(close))"])), FlatSpaces)
    pinned = gym.wrappers.TransformObservation(inner := make(), lambda x: x, inner.observation_space)
    assert [type(spaces_of(pinned, warmup=9)) for _ in range(2)] == [BarSpaces] * 2
