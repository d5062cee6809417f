"""What a sweep does with its trials, on fake agents."""

import json
import shutil
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep.config import Config
from btprep.evaluation.verdict import judge
from btprep.sweeps.folder import SweepFolder
from btprep.sweeps.plans import AgentFactory, Trial
from btprep.sweeps.result import choose
from tests.sweeps.fakes import BARS, Follower

pytestmark = pytest.mark.usefixtures("ran", "no_charts")

SAMPLES = Path(__file__).parents[1] / "samples"
SIGNS = {"sign": [-1, 1]}


def sweep(bars=BARS, agent=Follower, settings=SIGNS, **options):
    return bp.sweep(bars, agent, settings, **{"folds": 3, "seeds": 2, "out": "out", "progress": False} | options)


def trials(result, *keys):
    return [[trial[key] for key in keys] for trial in result.summary()["trials"]]


def test_it_finds_a_planted_edge_and_joins_the_chosen_test_periods():
    result = sweep(steps=7)
    expected = [[fold, seed, {"sign": sign}, sign == 1, 7] for fold in range(3) for seed in (0, 1) for sign in (-1, 1)]
    assert trials(result, "fold", "seed", "settings", "chosen", "steps") == expected
    for seed in (0, 1):
        parts = [Follower(seed).trade(BARS[start : start + 100], BARS[:start]) for start in (100, 200, 300)]
        growth = np.cumprod(np.concatenate([part.frame["equity"].pct_change().fillna(0) + 1 for part in parts]))
        np.testing.assert_allclose(result.curves[seed], growth)
        assert result.results[seed].total_return == result.seeds["total_return"][seed] == pytest.approx(growth[-1] - 1)
    assert result.curves.index.equals(BARS.index[100:])
    assert result.summary()["total_return"]["std"] == pytest.approx(result.curves.iloc[-1].std())
    assert (result.verdict.edge, result.verdict.trials) == (True, 2)
    assert result.folds["sign"].tolist() == [1, 1, 1]
    assert result.settings["folds_chosen"].tolist() == [0, 3]
    assert json.loads(Path("out/summary.json").read_text()) == result.summary()


def test_the_verdict_allows_for_the_settings_of_earlier_sweeps():
    assert sweep(trials=50).verdict.trials == 50
    with pytest.raises(bp.ConfigError, match="trials is 1, but this sweep alone has 2 settings"):
        sweep(trials=1)


def test_a_configs_test_bars_are_left_out():
    result = sweep(agent=AgentFactory(Config(test=0.25), function=Follower), folds=2)
    assert result.curves.index.equals(BARS.index[100:300])


def test_the_validation_bars_choose_even_when_the_test_disagrees():
    turned = bp.synthetic.autocorrelated(200, correlation=-0.6, volatility=0.01, price=BARS["close"].iloc[199])
    result = sweep(pd.concat([BARS[:200], turned.set_axis(BARS.index[200:])]), folds=1)
    assert result.settings["test_return"].idxmax() == 0
    assert result.folds["setting"].tolist() == [1]
    assert result.verdict.finding == "loss"


def test_a_setting_that_lost_seeds_ranks_below_the_others():
    assert choose([[1, 2], [9], [2, 2], [2, 2]]) == 2
    assert choose([[], [-1]]) == 1


@pytest.mark.parametrize("warm_start", [False, True])
def test_a_test_period_changes_nothing_trained_or_chosen_for_its_fold(warm_start):
    options = {"settings": {"lag": [1, 2, 3]}, "folds": bp.Folds(3, gap=4, warm_start=warm_start), "seeds": 1}
    changed = BARS.copy()
    changed.iloc[196:300] = 2 * bp.synthetic.random_walk(104, volatility=0.02).to_numpy()  # fold 1's gap and test
    before, after = sweep(**options), sweep(changed, out="changed", **options)

    def same(key):
        return [x == y for x, y in zip(trials(before, key), trials(after, key), strict=True)]

    assert same("weights") == same("validation") == [True] * 6 + [False] * 3
    assert all(same("chosen")[:6])
    assert not any(same("test")[3:6])


def test_an_error_in_a_test_period_does_not_change_the_choice():
    class Fragile(Follower):
        def trade(self, bars, history):
            assert self.sign < 0 or len(bars) < 100
            return super().trade(bars, history)

    with pytest.warns(bp.BtprepWarning, match="lack 6 test periods"):
        result = sweep(agent=Fragile)
    assert result.folds["sign"].tolist() == [1, 1, 1]
    assert result.verdict is None
    assert "nothing to judge" in str(result)


def claims_on_random_walks(markets):
    """How many the sweep claims an edge on, and how many the best test result would, if taken at face value."""
    claims = np.zeros(2, int)
    for market in markets:
        bars, settings = bp.synthetic.random_walk(600, volatility=0.01, seed=market), SIGNS | {"lag": range(1, 40, 4)}
        result = sweep(bars, settings=settings, folds=bp.Folds(1, validation=0.5), seeds=1, out=str(market))
        best = result.settings.loc[result.settings["test_return"].idxmax(), ["sign", "lag"]].astype(int)
        assert result.verdict.trials == 20
        claims += result.verdict.edge, judge([Follower(0, *best).trade(bars[300:], bars[:300])]).edge
    return claims


def test_the_best_of_20_settings_on_a_random_walk_is_no_edge():
    claimed, at_face_value = claims_on_random_walks(range(6))
    assert claimed == 0 < at_face_value


@pytest.mark.slow
def test_nor_is_it_on_many_random_walks():
    claimed, at_face_value = claims_on_random_walks(range(100, 160))
    print(f"of 60 markets, the sweep claimed {claimed}, and the best test at face value {at_face_value}")
    assert claimed <= 3 < at_face_value


def test_each_fold_can_start_from_the_last_ones_weights():
    result = sweep(settings={}, folds=bp.Folds(3, expand=False, warm_start=True))
    (kept,) = SweepFolder(result.out, {}).weights(Trial(1, 0, 0))
    np.testing.assert_allclose(kept, [200, BARS["close"][:200].sum()])


def test_several_symbols_share_the_folds_and_one_may_be_listed_late():
    other = bp.synthetic.autocorrelated(400, correlation=0.6, volatility=0.01, seed=3)[250:]
    result = sweep({"early": BARS, "late": other}, seeds=1)
    early, late = result.results[0].values()
    assert (early.frame.index[0], late.frame.index[0]) == (BARS.index[100], BARS.index[250])
    assert result.curves[0].iloc[-1] - 1 == pytest.approx((early.total_return + late.total_return) / 2)


def test_steps_can_be_swept_and_seeds_listed():
    result = sweep(settings={"steps": [3, 5]}, seeds=[9, 4], folds=1)
    assert trials(result, "seed", "steps") == [[9, 3], [9, 5], [4, 3], [4, 5]]


def test_a_setting_may_have_the_name_of_a_column():
    result = sweep(agent=lambda seed, **_: Follower(seed), settings={"fold": ["a"], "sharpe": ["b", "c"]}, folds=1)
    assert "settings.fold settings.sharpe" in str(result)


def test_no_trial_sees_what_another_changed():
    made = []

    def remembering(seed, sign):
        made.append(sign)
        return Follower(seed, sign, lag=len(made) * np.random.randint(1, 2**20) % 7 + 1)  # noqa: NPY002

    def forgetting(seed, sign):
        return Follower(seed, sign, lag=np.random.RandomState(seed).randint(1, 2**20) % 7 + 1)

    assert trials(sweep(agent=remembering), "test") == trials(sweep(agent=forgetting, out="other"), "test")


def test_a_warning_is_given_once():
    def noisy(seed, sign):
        warnings.warn("Mind the gap.", bp.BtprepWarning, stacklevel=1)
        return Follower(seed, sign)

    with pytest.warns(bp.BtprepWarning, match="Mind the gap") as caught:
        sweep(agent=noisy)
    assert len(caught) == 1


# Failing and resuming


def flaky(seed, sign):
    if (seed, sign) == (1, -1) and not Path("mended").exists():
        raise OSError("no\nluck")
    return Follower(seed, sign)


@pytest.mark.parametrize("warm_start", [False, True])
def test_failed_trials_are_recorded_the_rest_go_on_and_only_they_run_again(ran, warm_start):
    run = partial(sweep, agent=flaky, folds=bp.Folds(2, warm_start=warm_start))
    with pytest.warns(bp.BtprepWarning, match="2 of 8 trials failed.* fold 0, seed 1, sign=-1: OSError: no luck"):
        result = run()
    failed = result.trials.dropna(subset="error")
    assert failed[["seed", "sign"]].to_numpy().tolist() == [[1, -1]] * 2
    assert "in flaky" in failed["traceback"].iloc[0]
    assert ("weights of fold 0" in failed["error"].iloc[1]) == warm_start
    assert result.verdict.edge

    ran.clear()
    Path("mended").touch()
    resumed = run()
    assert [(task.seed, task.setting) for task in ran] == [(1, {"sign": -1})] * 2
    assert resumed.summary() == run(out="whole").summary() | {"out": "out"}


def test_a_finished_sweep_runs_nothing_and_finds_its_own_folder(ran):
    first = sweep(out=None, folds=1)
    ran.clear()
    assert sweep(out=None, folds=1).summary() == first.summary()
    assert not ran
    assert sweep(out=None, folds=1, steps=1).out != first.out


def test_ctrl_c_keeps_trials_that_had_finished_but_were_not_yet_written(ran, monkeypatch):
    def interrupted(*_):
        monkeypatch.setattr(SweepFolder, "keep", keep)
        raise KeyboardInterrupt

    keep = SweepFolder.keep
    monkeypatch.setattr(SweepFolder, "keep", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep()
    assert len(list(Path("out/trials").glob("*.zip"))) == len(ran) == 12


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"bars": BARS.assign(volume=1.0)}, "bars"),
        ({"settings": {"sign": [-1]}}, "settings"),
        ({"seeds": 2}, "seeds"),
        ({"steps": 1}, "steps"),
        ({"folds": bp.Folds(1, gap=1)}, "folds"),
        ({"folds": bp.Folds(1, warm_start=True)}, "starting weights"),
        ({"agent": partial(Follower, lag=2)}, "code"),
    ],
)
def test_a_folder_with_a_different_sweep_is_refused_and_left_alone(ran, change, named):
    run = partial(sweep, settings={"sign": [1]}, folds=1, seeds=1)
    run()
    files = {file: file.read_bytes() for file in Path("out").rglob("*.*")}
    with pytest.raises(bp.RunError, match=f"out holds a different sweep, with other {named}"):
        run(**change)
    assert len(ran) == 1
    assert {file: file.read_bytes() for file in Path("out").rglob("*.*")} == files


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("trials/fold0-seed0-setting0.zip", "PK", "setting0.zip.* Delete it"),
        ("sweep.json", "[", "Cannot read .*sweep.json"),
        ("sweep.json", '{"format": 99}', "newer btprep"),
    ],
)
def test_a_damaged_or_newer_folder(name, text, message):
    sweep(folds=1, seeds=1)
    Path("out", name).write_text(text)
    with pytest.raises(bp.RunError, match=message):
        sweep(folds=1, seeds=1)


def test_a_report_of_the_users_own_is_not_overwritten():
    Path("report.html").write_text("mine")
    with pytest.raises(bp.RunError, match=r"report\.html is not a sweep's"):
        sweep(out=".")


def test_a_folder_of_format_1_is_read_and_resumed(ran):
    shutil.copytree(SAMPLES / "sweep-1", "out")
    expected = json.loads(Path("out/summary.json").read_text())
    bars, folds = bp.read_bars(SAMPLES / "run-1/bars.csv"), bp.Folds(2, test=25, warm_start=True)
    result = sweep(bars, "out/config.toml", {"algorithm.entropy": [0.01, 0.1]}, folds=folds, seeds=1)
    assert not ran
    assert result.summary()["trials"] == expected["trials"]
    assert result.results[0].total_return == pytest.approx(expected["total_return"]["mean"])
    assert SweepFolder(result.out, {}).weights(Trial(0, 0, 0))


# Mistakes


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("asked", "error", "message"),
    [
        ({"folds": 300}, bp.DataError, "too few bars"),
        ({"settings": {"lag": [1, 90]}}, bp.DataError, "in fold 0 with lag=90. Training needs 91 bars"),
        ({"folds": bp.Folds(validation=0)}, bp.ConfigError, "validation is 0"),
        ({"settings": {"lags": [1]}}, bp.ConfigError, "no setting 'lags'. Did you mean 'lag'"),
        ({"settings": {"seed": [1]}}, bp.ConfigError, "seed cannot be swept"),
        ({"settings": {"steps": [1, -1]}}, bp.ConfigError, "with steps=-1"),
        ({"agent": None, "settings": {"polcy.cell": ["gru"]}}, bp.ConfigError, "Did you mean 'policy'"),
        ({"agent": None, "settings": {"market.fees": [0]}}, bp.ConfigError, "Did you mean 'fee'"),
        ({"agent": None, "settings": {"data.symbol": ["a"]}}, bp.ConfigError, "read once"),
        ({"agent": "absent.toml"}, bp.ConfigError, "Cannot read the config"),
        ({"agent": Follower(0)}, bp.ConfigError, "a new agent for each trial"),
        ({"agent": lambda sign: Follower(0)}, bp.ConfigError, "must take seed"),
        ({"agent": lambda seed, sign: Follower(0)}, bp.ConfigError, "seed 1, .* gave one with the seed 0"),
        ({"agent": lambda seed, sign: None}, bp.ConfigError, "but it gave None"),
        ({"agent": lambda seed, sign: 1 / 0}, bp.ConfigError, "(?s)No agent could be made.*ZeroDivisionError"),
        ({"agent": partial(lambda lock, seed, sign: None, LOCK)}, bp.ConfigError, "cannot be sent"),
        ({"seeds": 0}, bp.ConfigError, "seeds is 0"),
        ({"seeds": [1, 1]}, bp.ConfigError, "different seeds"),
        ({"seeds": 10**30}, bp.ConfigError, "must be a count"),
        ({"seeds": 50_000}, bp.ConfigError, "300,000 trials"),
        ({"steps": -1}, bp.ConfigError, "steps = -1"),
        ({"jobs": 0}, bp.ConfigError, "jobs = 0"),
        ({"ray": True}, bp.ConfigError, r"pip install 'ray>="),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_mistake_is_told_before_any_training(ran, monkeypatch, asked, error, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(error, match=message):
        sweep(**asked)
    assert not ran
    assert not Path("out").exists()
