from types import SimpleNamespace

import pytest

from btprep import Progress
from btprep.learning import monitors


@pytest.mark.parametrize(
    ("seconds_a_round", "told"),
    [(0.01, [110, 200]), (0.5, [110, 130, 150, 170, 190, 200]), (60, range(110, 201, 10))],
)
def test_a_log_gets_two_lines_from_a_short_fit_and_ten_from_a_long_one(seconds_a_round, told, monkeypatch, capsys):
    with monitors.progress_bar(done=100, goal=200) as show:
        for steps in range(101, 201):
            monkeypatch.setattr(monitors, "time", SimpleNamespace(monotonic=lambda n=steps: n * seconds_a_round))
            show(Progress(steps, 200, {"steps_per_second": 1234, "reward": 2e-4, "traded": 0}))
    lines = capsys.readouterr().err.splitlines()
    assert lines == [f"{steps}/200 steps  1,234 steps/s  reward +2.00 bp a step" for steps in told]
