from collections import Counter

import numpy as np
import pytest

import btprep as bp
from btprep.config import Config
from btprep.sweeps.plans import AgentFactory, combinations


def test_a_grid_has_each_combination_once():
    found = combinations({"a": np.array([1, 2, 1]), "b": [(8,), (8, 8)], "c": range(1)}, None, 0)
    assert found == [{"a": a, "b": b, "c": 0} for a in (1, 2) for b in ([8], [8, 8])]
    assert combinations({}, None, 0) == combinations({}, 5, 0) == [{}]


def test_draws_differ_repeat_and_need_no_list_of_the_grid():
    huge = {key: range(1000) for key in "abcdef"}
    assert combinations(huge, 9, 0) == combinations(huge, 9, 0) != combinations(huge, 9, 1)
    assert len({x["a"] for x in combinations({"a": range(10)}, 9, 0)}) == 9
    assert sorted(x["a"] for x in combinations({"a": {"low": 1, "high": 3}}, 9, 0)) == [1, 2, 3]


def test_a_logarithmic_range_fills_each_decade_alike():
    drawn = combinations({"rate": {"low": 1e-4, "high": 0.1, "log": True}}, 900, 0)
    decades = Counter(np.floor(np.log10(x["rate"])) for x in drawn)
    assert decades.keys() == {-4, -3, -2}
    assert min(decades.values()) > 250


@pytest.mark.parametrize(
    ("given", "draws", "message"),
    [
        ({"a": 1}, None, "a is 1, but must be a list"),
        ({"a": []}, None, "must be a list"),
        ({"a": [int]}, None, "sweep their names"),
        ({"a": [np.nan]}, None, "finite numbers"),
        ({"a": {"low": 1, "high": 2}}, None, "Give draws"),
        ({"a": {"low": 0, "high": 2, "log": True}}, 3, "from above 0"),
        ({"a": {"low": 1, "hihg": 2}}, 3, "Did you mean 'high'"),
        ({key: range(1000) for key in "abc"}, None, "1,000,000,000 settings"),
        (["a"], None, "must map names"),
    ],
)
def test_bad_settings(given, draws, message):
    with pytest.raises(bp.ConfigError, match=message):
        combinations(given, draws, 0)


def test_a_setting_changes_only_its_own_keys_of_the_config():
    base = Config(steps=5, policy={"encoder": "wavenet", "cell": "gru"}, algorithm={"entropy": 0.1})
    setting = {"policy.encoder.window": 8, "algorithm.entropy.start": 1, "market.fee": 0, "market": {"cash": 1}}
    assert AgentFactory(base).configure(setting, 7) == Config(
        steps=5,
        seed=7,
        policy={"encoder": {"name": "wavenet", "window": 8}, "cell": "gru"},
        algorithm={"entropy": {"start": 1}},
        market={"cash": 1, "fee": 0},
    )
    assert (base.policy["encoder"], setting["market"]) == ("wavenet", {"cash": 1})
