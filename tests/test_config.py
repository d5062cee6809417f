import re
import tomllib
from pathlib import Path

import pytest

import btprep as bp
from btprep._runtime.plugins import run_file
from btprep.config import Config, make_agent, read_config, template
from btprep.data import ReadOptions
from tests.helpers import SMALL_CONFIG


@pytest.fixture
def agent_from(tmp_path):
    def make(text, encoding="utf-8", donor=None):
        (tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return make_agent(read_config(tmp_path / "config.toml"), donor)

    return make


def settings_of(agent):
    encoder = agent.policy.streams["market"].encoder
    return (
        agent.policy.settings,
        encoder.window,
        encoder.filters,
        agent.market,
        agent.algorithm,
        agent.workers,
        agent.seed,
    )


def test_the_template_and_an_empty_file_both_give_the_defaults(agent_from, tmp_path, caplog):
    for agent in agent_from(""), agent_from(template()), bp.Agent():
        parts = type(agent.policy), agent.market, agent.algorithm, agent.workers, agent.seed
        assert parts == (bp.SparsePolicy, bp.Market(), bp.Direct(), bp.Workers(), 0)
    written_out = re.sub(
        r"^# (\w+ = .+|\[.+)",
        r"\1",
        template().partition("[policy]")[2].partition("\n# For VTrace")[0],
        flags=re.MULTILINE,
    )
    assert settings_of(agent_from(f"[policy]{written_out}")) == settings_of(bp.Agent(algorithm=bp.PPO()))
    agent_from(template())
    assert not caplog.records
    written = read_config(tmp_path / "config.toml")
    assert written.data == {}  # or `all_symbols = false` would keep a portfolio from being read by symbol
    assert (written.steps, written.test) == (Config().steps, Config().test)


@pytest.mark.parametrize("text", ["[workers]\nenvs = 8", "[market]\nreward = 'profit'"])
def test_ppo_is_the_default_for_parts_that_direct_is_not_meant_for(agent_from, text):
    agent = agent_from(text)
    assert (agent.algorithm, type(agent.policy)) == (bp.PPO(), bp.RecurrentPolicy)
    assert agent_from("[policy]\nunits = [4]").algorithm == bp.Direct()


@pytest.mark.parametrize(("start", "kind"), [("[data]", ReadOptions), ("For VTrace", bp.VTrace), ("For DQN", bp.DQN)])
def test_the_templates_commented_keys_are_the_defaults(start, kind):
    section = template().partition(start)[2].partition("\n\n")[0]
    table = tomllib.loads("\n".join(re.findall(r"^# (\w+ = .+)", section, re.MULTILINE)))
    assert kind(**table) == kind()
    assert set(re.findall(r"^# (\w+) =", section, re.MULTILINE)) == kind.model_fields.keys() - {"auxiliary"}


def test_the_benchmarks_config_loads():
    agent = make_agent(read_config(Path(__file__).parents[1] / "benchmarks" / "benchmark.toml"))
    assert (agent.policy.streams["market"].window, agent.market.fee, agent.workers.envs) == (128, 1e-5, 64)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(agent_from, encoding):
    text = f"# fees in \N{POUND SIGN}\n{SMALL_CONFIG}".replace("\n", "\r\n")
    assert settings_of(agent_from(text, encoding)) == settings_of(agent_from(SMALL_CONFIG))


def test_a_donor_gives_its_policy_and_the_settings_that_the_config_leaves_out(agent_from):
    donor = agent_from(SMALL_CONFIG)
    agent = agent_from("[market]\nfee = 0.5", donor=donor)
    assert agent.policy is donor.policy is agent_from(SMALL_CONFIG, donor=donor).policy
    assert (agent.market.fee, agent.market.episode_bars, agent.algorithm) == (0.5, 20, donor.algorithm)
    with pytest.raises(bp.ConfigError, match="differs"):
        agent_from(SMALL_CONFIG.replace("window = 5", "window = 6"), donor=donor)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[markt]", "Did you mean 'market'"),
        ("[algorithm]\nepoch = 2", "Did you mean 'epochs'"),
        ("[algorithm]\nname = 'sac'", "'ppo'"),
        ("[policy]\ncel = 'gru'", "Did you mean 'cell'"),
        ("[policy]\nencoder = { windw = 8 }", "Did you mean 'window'"),
        ("[policy]\nencoder = 'causalconv'", "Did you mean 'causal_conv'"),
        ("[policy]\nencoder = { name = 'transformer', patch = 0 }", "'transformer' cannot be made with {'patch': 0}"),
        ("[policy]\npreprocessor = { width = 3 }", "needs a name"),
        ("[policy]\nencoder = 5", "must be a table"),
        ("[workers]\nenvs = 'many'", "envs = 'many'"),
        ("market = 3", "market = 3"),
        ("fee = 0.001", r"belongs under \[market\]"),
        ("[market]\nfee = 0,1", "line 2"),
        pytest.param("#" * 1_000_001, "bytes long", id="too long"),
    ],
)
def test_a_mistake_is_named(agent_from, text, message):
    with pytest.raises(bp.ConfigError, match=message):
        agent_from(text)


def test_streams_nested_encoders_and_the_users_own_classes_are_made_by_name(tmp_path):
    (tmp_path / "own.py").write_text(
        "import keras\ndef smooth(width): return keras.layers.Conv1D(2, width, padding='causal')"
    )
    (tmp_path / "config.toml").write_text("""
[policy]
name = "feed_forward"
[policy.streams.prices]
preprocessor = { name = "smooth", width = 7 }
encoder = { name = "revin", encoder = { name = "mlp", window = 6 } }
[policy.streams.history]
series = ["drawdown"]
window = 4
""")
    config = read_config(tmp_path / "config.toml")
    with pytest.raises(bp.ConfigError, match=r"no preprocessor named 'smooth'.*--code"):
        make_agent(config)
    policy = make_agent(config, code=run_file(tmp_path / "own.py")).policy
    prices, history = policy.streams["prices"], policy.streams["history"]
    assert (type(policy), prices.preprocessor.kernel_size, prices.window) == (bp.FeedForwardPolicy, (7,), 6)
    assert (history.series, history.window) == (("drawdown",), 4)


def test_a_setting_of_another_learner_names_that_learner(agent_from):
    with pytest.raises(bp.ConfigError, match=r"PPO has no setting 'stay_flat'.* name = 'direct'\.$") as refusal:
        agent_from("[algorithm]\nstay_flat = false")
    way_out = str(refusal.value).rpartition(": ")[2].rstrip(".")
    assert agent_from(f"[algorithm]\nstay_flat = false\n{way_out}").algorithm == bp.Direct(stay_flat=False)
