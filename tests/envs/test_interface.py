"""What Gymnasium and its users expect of an environment."""

import copy
import gc
import pickle
import threading

import backtrader as bt
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from btprep import BtprepError, ConfigError, DataError, Market, synthetic
from tests.envs.playing import BACKTRADER, BOTH, FLAT, LONG, SHORT, TRADING, assert_alike, from_the_top, make, play
from tests.helpers import run_python
from tests.market.markets import REAL, THREE, bars_of

BARS = REAL[:300]
SEVERAL = {symbol: bars.loc["1999"] for symbol, bars in THREE.items()}
both = pytest.mark.parametrize("name", BOTH)


@both
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("bars", "rules"),
    [
        (BARS.assign(funding=[np.nan, 0.001, np.nan] * 100).tz_localize("UTC"), {"episodes": "ordered"}),
        (SEVERAL, {"continuous": True}),
        (SEVERAL, {"portfolio": True}),
        (SEVERAL, {"pair": ["spx", "oil"]}),
    ],
)
def test_it_passes_gymnasiums_checks(name, bars, rules):
    check_env(gym.make(name, bars=bars, market=Market(**rules)).unwrapped, skip_render_check=True)


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium, btprep",
        "import btprep; assert 'numpy' not in sys.modules; importlib.util.find_spec('gymnasium'); import gymnasium",
    ],
    ids=["gymnasium first", "btprep first"],
)
def test_raw_bars_need_no_tensorflow_and_plots_no_backend(imports):
    code = f"""
import sys, importlib.util
{imports}
assert not {{"pandas", "backtrader"}} & set(sys.modules)
for name in {BOTH}:
    env = gymnasium.make(name, bars=btprep.synthetic.sine(200), render_mode="rgb_array")
    env.reset(), env.step(0), env.render(), env.close()
print({{"tensorflow", "keras", "backtrader.plot", "matplotlib.pyplot", "tkinter"}} & set(sys.modules))
"""
    assert run_python(code).strip() == "set()"


def test_the_window_ends_with_the_bar_that_has_just_closed():
    env = make(TRADING, BARS, window=7)
    for row, step in enumerate(from_the_top(env, [LONG] * 5), 6):
        window = BARS[row - 6 : row + 1]
        np.testing.assert_array_equal(step.observation["bars"], window[env.unwrapped.columns])
        assert step.observation["time"].tolist() == [time.timestamp() for time in window.index]
        assert step.info["time"] == window.index[-1]


@both
def test_no_step_depends_on_a_later_bar(name):
    changed = {symbol: bars.mul(np.where(bars.index > "1999-03", 3, 1), axis=0) for symbol, bars in SEVERAL.items()}
    envs = [make(name, bars, {"portfolio": True}, window=5) for bars in (SEVERAL, changed)]
    one, other = (from_the_top(env, [[LONG, SHORT, LONG]] * 40) for env in envs)
    known = sum(step.info["time"] <= np.datetime64("1999-03-01") for step in one)
    assert_alike(one[:known], other[:known])
    assert one[known].reward != other[known].reward


def test_blanks_give_way_to_the_last_value():
    env = make(TRADING, bars_of([1] * 5, rate=[np.nan, 2, np.nan, 3, np.nan]), window=4, columns="rate")
    assert from_the_top(env, [])[0].observation["bars"].ravel().tolist() == [0, 2, 2, 3]


def test_other_instruments_columns_can_be_observed():
    env = make(TRADING, SEVERAL, {"symbols": "spx"}, columns=["close", "ndx.close"])
    assert from_the_top(env, [])[0].observation["bars"].tolist() == [[SEVERAL[x].close.iloc[0] for x in ("spx", "ndx")]]
    pair = make(TRADING, SEVERAL, {"pair": ["spx", "oil"]}).unwrapped
    assert from_the_top(pair, [])[0].observation["bars"][0, pair.columns.index("oil.close")] < 20


@both
def test_an_agent_may_change_what_it_is_given(name):
    env = make(name, BARS, window=5)
    expected = from_the_top(env, [LONG] * 3)
    observation, info = env.reset(options={"start": "1900"})
    for _ in range(3):
        for array in (*observation.values(), info["size"], info["target"]):
            array[:] = 7
        observation, *_, info = env.step(LONG)
    assert_alike((observation, info), (expected[-1].observation, expected[-1].info))


@both
def test_widening_the_window_changes_the_space(name):
    env = make(name, BARS, window=5)
    env.unwrapped.widen(50)
    env.unwrapped.widen(20)
    assert env.observation_space["bars"].shape[0] == 50
    assert_alike(play(env, [LONG], seed=1), play(make(name, BARS, window=50), [LONG], seed=1))


@both
@pytest.mark.parametrize(
    ("rules", "good", "bad", "message"),
    [
        ({}, LONG, [3, -1, 1.0, None, "1", True, [1, 1], [[1], 1]], r"whole number from 0 to 2.*\[-1.0, 0.0, 1.0\]"),
        ({"continuous": True}, [0.5], [[1.5], np.nan, [0, 0], []], "from -1 to 1"),
        ({"portfolio": True}, [0, 1, 2], [1, [0, 1], [0, 1, 3]], r"shape \[3\]"),
    ],
)
def test_an_invalid_action_is_refused_and_changes_nothing(name, rules, good, bad, message):
    env = make(name, SEVERAL, rules).unwrapped
    expected = play(env, [good], seed=0)[-1]
    env.reset(seed=0)
    for action in bad:
        with pytest.raises(ConfigError, match=message):
            env.step(action)
    assert_alike(env.step(good), expected)


@both
def test_a_step_outside_an_episode_is_refused(name):
    env = make(name, BARS, {"episode_bars": 2}).unwrapped
    with pytest.raises(BtprepError, match="none has begun"):
        env.step(FLAT)
    assert len(play(env, [FLAT] * 9)) == 3
    with pytest.raises(gym.error.ResetNeeded, match="has ended"):
        env.step(FLAT)
    env.reset()
    env.close()
    with pytest.raises(BtprepError, match="reset"):
        env.step(FLAT)


@both
@pytest.mark.parametrize(
    ("bars", "settings", "error", "message"),
    [
        (BARS[:100], {}, DataError, "127 bars before"),
        (BARS[:0], {}, DataError, "supply more bars"),
        (BARS, {"warmup": 10**12}, DataError, "supply more bars"),
        (BARS, {"window": 0}, ConfigError, "window"),
        (BARS, {"windw": 5}, ConfigError, "Did you mean 'window'"),
        (BARS, {"market": 5}, ConfigError, "market"),
        (BARS, {"columns": ["clos"]}, DataError, "Did you mean 'close'"),
        (BARS, {"columns": ["close"], "features": True}, ConfigError, "one or the other"),
        (BARS.assign(volume=1e31), {}, DataError, "'volume' is 1e"),
    ],
)
def test_a_bad_setting_is_named(name, bars, settings, error, message):
    with pytest.raises(error, match=message):
        gym.make(name, bars=bars, **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"begin": 1}, "no setting 'begin'"),
        ({"start": "1999-06"}, "needs a symbol"),
        ({"symbol": "spy"}, "Did you mean 'spx'"),
        ({"symbol": "spx", "start": 5}, "must be a time"),
        ({"symbol": "spx", "start": "soon"}, "must be a time"),
        ({"symbol": "spx", "start": "1999-06-01T00:00Z"}, "must be a time"),
        ({"symbol": "spx", "start": "2020"}, "end at 1999-12-31"),
    ],
)
def test_a_bad_option_of_reset_is_named(options, message):
    with pytest.raises(BtprepError, match=message):
        make(TRADING, SEVERAL).reset(options=options)


@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_running_environment_goes_on_as_it_does(copy_of):
    env = make(TRADING, BARS).unwrapped
    play(env, [LONG, SHORT], seed=0)
    assert_alike(*([each.step(action) for action in (SHORT, LONG, LONG)] for each in (copy_of(env), env)))


def test_a_batch_checks_its_size_seeds_and_actions():
    with pytest.raises(ConfigError, match="num_envs"):
        gym.make_vec(TRADING, 0, bars=BARS)
    with pytest.raises(ConfigError, match="GB of memory"):
        gym.make_vec(TRADING, 100_000, bars=synthetic.sine(100_100), window=100_000)
    envs = gym.make_vec(TRADING, 4, bars=BARS)
    with pytest.raises(ConfigError, match="2 seeds for 4"):
        envs.reset(seed=[1, 2])
    assert_alike(envs.reset(seed=[3, 4, 5, 6]), envs.reset(seed=3))
    with pytest.raises(ConfigError, match=r"shape \[4\]"):
        envs.step([0, 1])


@pytest.mark.parametrize("every", [1, 2])
def test_a_batch_takes_a_step_limit_and_a_reset_mask_as_gymnasiums_own_does(every):
    settings = {"bars": BARS, "market": Market(decide_every=every), "max_episode_steps": 3}
    both = [gym.make_vec(TRADING, 3, mode, **settings) for mode in ("vector_entry_point", "sync")]
    actions, mask, truncations = np.array([LONG, SHORT, LONG]), np.array([True, False, True]), 0
    with pytest.raises(gym.error.ResetNeeded):
        both[0].reset(options={"reset_mask": mask})
    assert_alike(*(envs.reset(seed=0)[0] for envs in both))
    for step in range(12):
        if step in (1, 4, 9):
            ours, theirs = (envs.reset(seed=step % 3 or None, options={"reset_mask": mask}) for envs in both)
            assert_alike((ours[0], ours[1]["_equity"]), (theirs[0], theirs[1]["_equity"]))
        ours, theirs = (envs.step(actions)[:4] for envs in both)
        assert_alike(ours, theirs)
        truncations += ours[3].sum()
    assert truncations > 3
    with pytest.raises(ConfigError, match="3 booleans"):
        both[0].reset(options={"reset_mask": [0, 2]})
    with pytest.raises(ConfigError, match="max_episode_steps"):
        gym.make_vec(TRADING, 3, bars=BARS, max_episode_steps=0)


def test_gymnasiums_vector_wrappers_work_on_a_batch():
    envs = gym.make_vec(TRADING, 2, bars=BARS, market=Market(episode_bars=3))
    envs = gym.wrappers.vector.DictInfoToList(gym.wrappers.vector.RecordEpisodeStatistics(envs))
    envs.reset(seed=0)
    infos = [envs.step(np.array([LONG, SHORT]))[-1] for _ in range(7)][-1]
    assert [info["episode"]["l"] for info in infos] == [3, 3]
    assert [info["episode"]["r"] for info in infos] == pytest.approx([np.log(x["equity"] / 1e5) for x in infos])


def test_the_plot_shows_longs_and_shorts():
    def pixels(frame, color):
        return (frame == color).all(axis=-1).sum()

    envs = gym.make_vec(TRADING, 2, bars=BARS, render_mode="rgb_array")
    envs.reset(seed=0)
    for _ in range(5):
        envs.step([LONG, SHORT])
    (long, short), green, red = envs.render(), (0x14, 0x85, 0x5C), (0xC8, 0x40, 0x2F)
    assert pixels(long, green) > 1000 > pixels(long, red)
    assert pixels(short, red) > 1000 > pixels(short, green)


@pytest.mark.filterwarnings("error")
def test_a_portfolio_is_drawn_from_its_first_bar_whatever_its_symbols():
    bars = {"$a^$": BARS, "_b": BARS[5:]}
    env = make(BACKTRADER, bars, {"portfolio": True}, render_mode="rgb_array")
    from_the_top(env, [])
    first = env.render()
    assert (first.shape, first.dtype) == ((540, 960, 3), np.uint8)
    from_the_top(env, [[LONG, SHORT]] * 9)
    assert (env.render() != first).any()


def test_resets_leave_no_thread_and_no_cerebro_behind():
    def cerebros():
        gc.collect()
        return sum(type(x) is bt.Cerebro for x in gc.get_objects())

    before = threading.active_count(), cerebros()
    env = make(BACKTRADER, BARS)
    for seed in range(20):
        play(env, [LONG, SHORT], seed=seed)
    assert (threading.active_count(), cerebros() - 1) == before
