import json
import subprocess
import sys
from typing import Any

import numpy as np
import pandas as pd
import pytest
import typer
from arch.data import sp500
from typer.testing import CliRunner

from btprep.cli import app
from btprep.cli.arguments import with_read_options
from btprep.data import ReadOptions
from btprep.errors import ConfigError


@pytest.fixture
def path(tmp_path):
    """Hourly bars with a gap of five hours, a row of nulls and a jump."""
    times = pd.date_range("2024-03-13", periods=40, freq="h").delete([10, 11, 12, 13])
    closes = [f"{100 + at % 2 / 10 + 30 * (at >= 30):.1f}".replace(".", ",") for at in range(len(times))]
    closes[20] = "null"
    rows = [f"{time:%d.%m.%Y %H:%M};{close};x" for time, close in zip(times, closes, strict=True)]
    path = tmp_path / "[bold]abc.csv"
    path.write_text("\n".join(["Prices", "Datum;Schluss;[red]Note\x1b[0m", *rows]))
    return str(path)


def test_json_gives_the_layout_the_drops_the_gaps_and_the_jumps(path):
    found = json.loads(CliRunner().invoke(app, ["inspect", path, "--json", "--timezone", "+01:00"]).stdout)
    (file,), (series,), (dropped,) = found["files"], found["series"], found["dropped"]
    assert (file["separator"], file["decimal"], file["header_line"], file["times"]) == (";", ",", 2, "day-first")
    assert file["columns"] == {"date": "Datum", "close": "Schluss"}
    assert (found["bars"], series["bar_seconds"], series["start"]) == (35, 3600, "2024-03-12T23:00:00+00:00")
    assert (dropped["rows"], dropped["reason"], dropped["first"]) == (1, "with no prices", f"{path}, line 23")
    assert [gap["length"] for gap in series["longest_gaps"]] == ["5 hours", "2 hours"]
    assert series["largest_jumps"] == [{"time": "2024-03-14T09:00:00+00:00", "change": pytest.approx(130 / 100.1 - 1)}]


def test_the_text_shows_users_names_as_they_are(path):
    text = CliRunner().invoke(app, ["inspect", path]).stdout
    for part in (
        "[bold]abc.csv",
        r"[red]Note\x1b[0m",
        "1 hour",
        "5 hours after 2024-03-13T09:00:00",
        "+29.9%",
        "line 23",
    ):
        assert part in text


def test_padding_and_a_change_of_the_volumes_unit_are_shown(tmp_path):
    def series(frame, *flags):
        frame.to_csv(tmp_path / "a.csv")
        return CliRunner().invoke(app, ["inspect", str(tmp_path), *flags]).stdout

    bars = sp500.load().drop(columns="Adj Close")
    (sound,) = json.loads(series(bars, "--json"))["series"]
    assert (sound["padded_runs"], sound["volume_change"]) == (0, None)
    bars.loc["2010-06-01":, "Volume"] *= 100
    bars.loc["2001-03-05":"2001-03-07"] = np.array([1234] * 4 + [0])
    (found,) = json.loads(series(bars, "--json"))["series"]
    assert found["longest_padded_runs"] == [{"start": "2001-03-05T00:00:00", "bars": 3}]
    assert found["volume_change"] == {"time": "2010-06-01T00:00:00", "factor": pytest.approx(100, rel=0.3)}
    text = series(bars)
    assert "3 bars from 2001-03-05" in text
    assert "times as large at 2010-06-01" in text


def test_one_bar_has_no_size(tmp_path):
    (tmp_path / "a.csv").write_text("2024-03-13,5")
    assert "bar size  unknown" in CliRunner().invoke(app, ["inspect", str(tmp_path)]).stdout


@pytest.mark.parametrize(("argument", "unloaded"), [(None, "tensorflow"), ("--help", "pandas")])
def test_nothing_slow_is_loaded_without_need(argument, unloaded, path):
    script = f"import sys, btprep.cli; btprep.cli.app(standalone_mode=False); sys.exit({unloaded!r} in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "inspect", argument or path], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", [[], ["train"], ["backtest"], ["sweep"], ["predict"], ["export"]])
def test_help_shows_no_python_type_for_a_list_or_a_flag_that_takes_no_value(command):
    text = CliRunner().invoke(app, [*command, "--help"]).stdout
    assert "--help" in text
    assert "<bool" not in text
    assert "<list" not in text


def given(*flags):
    received, command = [], typer.Typer()

    @command.command()
    @with_read_options
    def run(*, reading: dict[str, Any]):
        received.append(reading)

    CliRunner().invoke(command, flags, catch_exceptions=False)
    return received[0]


def test_a_command_gets_only_the_flags_that_were_given():
    assert given() == {}
    assert given("--no-adjusted", "--header-line", "0", "--columns", "close=Last, volume=7", "--separator", "tab") == {
        "adjusted": False,
        "header_line": 0,
        "columns": {"close": "Last", "volume": "7"},
        "separator": "\t",
    }


@pytest.mark.parametrize("name", ReadOptions.model_fields)
def test_every_option_has_a_flag(name):
    default, flag = ReadOptions().model_dump()[name], name.replace("_", "-")
    default = False if name == "adjusted" else default  # its "auto" is to give neither flag
    assert given(*([f"--no-{flag}"] if default is False else [f"--{flag}", default or ""])) == {name: default}


def test_a_wrong_flag_gets_the_same_error_as_in_python():
    with pytest.raises(ConfigError, match="date_order = 'xyz'"):
        given("--date-order", "xyz")
