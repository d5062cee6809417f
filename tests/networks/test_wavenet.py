import numpy as np
import pytest

from btprep.config import Config, make_agent
from btprep.encoders.windows import encode_windows
from networks.wavenet import WaveNet
from tests.helpers import BARS, run_python


@pytest.mark.parametrize("window", [2, 8, 11])
def test_along_the_series_equals_per_window_and_uses_the_whole_window(window):
    encoder, x = WaveNet(window, filters=4), np.random.default_rng(0).normal(size=(2, 30, 3)).astype("float32")
    slow = encode_windows(encoder, x, window)
    np.testing.assert_allclose(encoder.encode_series(x), slow, atol=1e-5)
    x[:, 0] = np.nan
    assert np.isnan(encoder(x[:, :window])).all()


def test_a_config_finds_it_by_name_and_a_new_process_loads_it_unasked(tmp_path):
    tables = {"policy": {"encoder": {"name": "wavenet", "window": 6, "filters": 4}}, "workers": {"envs": 4}}
    agent = make_agent(Config(**tables)).fit(BARS, 1)
    agent.save(tmp_path / "run")
    BARS.to_csv(tmp_path / "bars.csv")
    code = "import btprep as bp; print(bp.load('run').backtest(bp.read_bars('bars.csv')).total_return)"
    assert float(run_python(code, cwd=tmp_path)) == pytest.approx(agent.backtest(BARS).total_return, rel=1e-9)
