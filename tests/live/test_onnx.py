"""An ONNX export behind a trader and on its own. Converting takes seconds, so most of these run the saved sample."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import btprep as bp
from btprep.live.onnx.file import with_checksum
from btprep.live.replaying import replay_journal
from tests.cli.commands import btprep
from tests.helpers import run_python
from tests.live.agents import rows_of
from tests.samples.write_trader_3 import going_on, make_agent, read_assets

pytestmark = pytest.mark.filterwarnings("ignore::btprep.BtprepWarning")

SAMPLES = Path(__file__).parents[1] / "samples"
MODEL, TRADER = SAMPLES / "onnx-1" / "model.onnx", SAMPLES / "trader-3"
ASSETS, AGENT = read_assets(TRADER), make_agent()
ROWS = rows_of(ASSETS)


def shown(trader):
    levels = [np.nan if x is None else x for own in trader.levels.values() for x in own.values()]
    units = [x for each in (trader.held, trader.wanted, trader.order) for x in each.values()]
    return [*units, *levels, trader.equity, len(trader.doubted)]


def test_a_file_of_format_1_goes_on_from_the_state_of_a_tensorflow_trader():
    trader = bp.load_trader(MODEL, TRADER / "trader.state")
    assert (trader.doubted, list(trader.held)) == (["c"], ["b", "c"])
    np.testing.assert_allclose(going_on(trader, ASSETS), json.loads((TRADER / "expected.json").read_text()), rtol=1e-9)


def test_the_two_runtimes_take_turns_on_one_state_and_journal(tmp_path):
    """The bars have a dividend and a doubted fall, and the account is real for some of them."""
    history, state, journal = {name: x[:5] for name, x in ASSETS.items()}, tmp_path / "state", tmp_path / "journal"
    alone = AGENT.live().warm_up(history)
    bp.load_trader(MODEL, journal=journal).warm_up(history).save(state)
    for n, row in enumerate(ROWS[5:], 5):
        trader = AGENT.live(state, journal=journal) if n % 4 == 0 else bp.load_trader(MODEL, state, journal=journal)
        account = {"units": alone.wanted, "equity": 50_000 + n} if 20 < n < 34 else {}
        assert trader.step(row, **account) == pytest.approx(alone.step(row, **account))
        np.testing.assert_allclose(shown(trader), shown(alone), rtol=1e-9)
        trader.save(state)
    assert len(replay_journal(AGENT._state.strategy, AGENT.market, journal).times) == 35


@pytest.mark.parametrize("change", [{"close": -1.5}, {"high": 1.0}, {"volume": np.inf}, {"dividend": 1e3}])
def test_both_refuse_a_bar_in_the_same_words(change):
    messages = []
    for trader in (AGENT.live(), bp.load_trader(MODEL)):
        trader.warm_up({name: x[:10] for name, x in ASSETS.items()})
        with pytest.raises(bp.DataError, match=" of b is ") as refusal:
            trader.step(ROWS[10] | {"b": dict(ASSETS["b"].iloc[10], time=ASSETS["b"].index[10]) | change})
        assert trader.step(ROWS[10])
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


def test_it_trades_only_the_symbols_of_the_export_whichever_come_first():
    trader = bp.load_trader(MODEL)
    trader.step({"c": ROWS[0]["c"]})
    assert list(trader.held) == ["a", "b", "c"]
    with pytest.raises(bp.ConfigError, match=r"exported for 'a', 'b', 'c', so it cannot trade .*'d'"):
        trader.add("d", ASSETS["a"])
    with pytest.raises(bp.DataError, match="no place for 'd'"):
        trader.step({"d": ROWS[1]["a"]})
    with pytest.raises(bp.ConfigError, match="so it cannot trade 'a', 'b'"):
        bp.load_trader(MODEL, symbols=["a", "b"])
    passing_over = bp.load_trader(MODEL, symbols=["c", "b", "a"])
    passing_over.step({"d": ROWS[1]["a"]})
    assert passing_over.time == ASSETS["a"].index[1]


class Alone:
    """The file under ONNX Runtime, as a program without btprep runs it."""

    def __init__(self):
        self.session = onnxruntime.InferenceSession(MODEL)
        self.about = {key: json.loads(x) for key, x in self.session.get_modelmeta().custom_metadata_map.items()}
        self.state = np.zeros(self.about["state_size"])

    def step(self, row, scale=1, **optional):
        bars = np.array([ASSETS[name][self.about["columns"]].iloc[row] for name in self.about["symbols"]])
        inputs = {"time": ASSETS["a"].index[row].timestamp(), "bars": bars * scale, "state": self.state} | optional
        values = self.session.run(None, {name: np.array(x, float) for name, x in inputs.items()})
        out = dict(zip((x.name for x in self.session.get_outputs()), values, strict=True))
        self.state = out["next_state"]
        return out


def test_the_file_has_standard_operators_and_fixed_shapes_of_float64():
    model = onnx.load(MODEL)
    onnx.checker.check_model(model, full_check=True)
    assert {x.domain for x in model.graph.node} == {""}
    assert [x.name for x in Alone().session.get_inputs()] == ["time", "bars", "state"]
    for value in [*model.graph.input, *model.graph.output]:
        assert value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
        assert all(size.dim_value > 0 for size in value.type.tensor_type.shape.dim)


def test_alone_it_warms_up_takes_events_and_a_real_account_and_confirms_as_a_trader_does():
    alone, trader = Alone(), AGENT.live().warm_up({name: x[:8] for name, x in ASSETS.items()})
    for row in range(8):
        assert np.isnan(alone.step(row, mode=[2])["target"]).all()
    for row in range(8, 40):
        account = {"units": trader.wanted, "equity": 50_000} if row > 20 else {}
        real = {"real_units": list(trader.wanted.values()), "real_equity": [50_000]} if account else {}
        events = [x.iloc[row].reindex(alone.about["optional_columns"]) for x in ASSETS.values()]
        out = alone.step(row, mode=[row == 29], optional_bars=events, **real)
        expected = [trader.step(ROWS[row], **account, confirm=row == 29), trader.wanted, trader.order]
        np.testing.assert_allclose([out["target"], out["wanted"], out["order"]], [[*x.values()] for x in expected])


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"scale": -1}, "a price must be a positive number"),
        ({"scale": np.nan}, "Every value at the time"),
        ({"time": 0}, "must be later than the last"),
        ({"time": np.nan}, "must be later than the last"),
        ({"mode": [7]}, "The mode is 7"),
        ({"real_units": [1, 1, 1]}, "The equity is nan"),
        ({"real_equity": [5e4]}, "The units are nan"),
        ({"real_units": [1, 1, 1], "real_equity": [0]}, "The equity is 0, as from a broker"),
    ],
)
def test_a_refused_bar_gives_a_fault_and_no_order_and_leaves_the_state(inputs, reason):
    alone = Alone()
    before = [alone.step(row) for row in range(4)][-1]
    assert (before["fault"], before["order"].all()) == (0, True)
    out = alone.step(4, **inputs)
    assert reason in alone.about["faults"][int(out["fault"].item())].format(f"{out['fault_value'].item():g}")
    np.testing.assert_array_equal(out["next_state"], before["next_state"])
    np.testing.assert_array_equal([out["target"], out["order"]], [[np.nan] * 3, [0] * 3])


def test_a_damaged_a_foreign_and_a_newer_file_are_refused(tmp_path):
    content, path = MODEL.read_bytes(), tmp_path / "model.onnx"
    model = onnx.load(MODEL)
    onnx.helper.set_model_props(model, {"btprep_format": "2"})
    cases = [
        (b"", "is not an ONNX export of btprep's"),
        (content[:-1], "cut short"),
        (model.SerializeToString(), "is not an ONNX export of btprep's"),
        (content[:9000] + bytes([content[9000] ^ 1]) + content[9001:], "fails its checksum"),
        (with_checksum(model.SerializeToString()), "written by a newer btprep"),
        (with_checksum(b"of a later ONNX"), "ONNX Runtime cannot load"),
    ]
    for broken, message in cases:
        path.write_bytes(broken)
        with pytest.raises(bp.RunError, match=message):
            bp.load_trader(path)
    assert "There is no file" in btprep("predict", tmp_path / "absent.onnx").said


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(bp.ConfigError, match=r"pip install '\.\[onnx\]'"):
        bp.load_trader(MODEL)


def test_an_export_replaces_no_other_model(tmp_path):
    (path := tmp_path / "mine.onnx").write_bytes(b"mine")
    with pytest.raises(bp.RunError, match="other than an earlier export"):
        AGENT.export(path, symbols=["a"])
    assert path.read_bytes() == b"mine"


ONLY_THE_RUNTIME = """
import sys
sys.modules |= dict.fromkeys(["tensorflow", "keras", "onnx", "tf2onnx", "backtrader", "matplotlib"])
from btprep.cli import main
main()
"""


def test_predict_gives_a_traders_answers_across_a_restart_without_tensorflow(tmp_path):
    bars = {name: x.drop(columns="dividend") for name, x in ASSETS.items()}
    answers, trader = [], AGENT.live()
    for end in (12, 25):
        pd.concat({name: x[:end] for name, x in bars.items()}, names=["symbol"]).to_csv(tmp_path / "bars.csv")
        arguments = "predict", MODEL, tmp_path / "bars.csv", "--state", tmp_path / "state", "--skip-seen"
        answers += map(json.loads, run_python(ONLY_THE_RUNTIME, *arguments).splitlines())
    expected = [(trader.step(row), trader.order) for row in rows_of(bars)[:25]]
    assert [(x["target"], x["order"]) for x in answers] == expected
