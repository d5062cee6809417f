"""Each ready-made model's weights, speed, peak memory and share of a planted edge, each in a process of its own.

python benchmarks/models.py [NAME...]     # the table
python benchmarks/models.py --paths       # along the series against per window, at window 128
"""

import json
import resource
import statistics
import subprocess
import sys
from importlib.metadata import entry_points

import numpy as np

import btprep as bp

CORRELATION, STEPS, ROUND = -0.3, 200_000, 64 * 64
OFFERED = {entry.name: entry for entry in entry_points(group="btprep.encoders")}
CELLS = "gru", "mingru", "layer_norm_lstm"
BUILT_IN = ["causal_conv", *CELLS, "feed_forward", "separate_critic", "continuous"]
MODELS = [*BUILT_IN, *OFFERED, "stacked_lstm", "autoencoder"]


def agent_for(name: str, train: object) -> bp.Agent:
    """The default agent without fees, with one thing changed."""
    from networks.autoencoder import pretrain
    from networks.stacked_lstm import StackedLSTMPolicy

    kind = {"feed_forward": bp.FeedForwardPolicy, "stacked_lstm": StackedLSTMPolicy}.get(name, bp.RecurrentPolicy)
    settings = {"cell": name} if name in CELLS else {"separate_critic": name == "separate_critic"}
    policy = kind(encoder=OFFERED[name].load()() if name in OFFERED else None, **settings)
    agent = bp.Agent(policy, bp.Market(fee=0, continuous=name == "continuous"), bp.PPO()).fit(train, 0)
    if name == "autoencoder":
        pretrain(policy.streams["market"].encoder, train, policy.streams["market"].expressions)
    return agent


def measure(name: str) -> dict[str, float]:
    bars = bp.synthetic.autocorrelated(70_000, correlation=CORRELATION, seed=10)
    train, test = bp.split(bars, test=2 / 7)
    agent = agent_for(name, train).fit(train, STEPS, progress=False)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    returns = np.log(test["close"] / test["open"]).to_numpy()
    best = np.sum(np.sign(CORRELATION * returns[:-1]) * returns[1:])
    return {
        "weights": sum(int(np.prod(weight.shape)) for weight in agent.policy.trainable_weights),
        "speed": agent.learning_curve["steps_per_second"].median(),
        "megabytes": megabytes,
        "share": np.log1p(agent.backtest(test, history=train).total_return) / best,
    }


def print_table(names: list[str]) -> None:
    print("| Model | Weights | Steps/s | Times the first | Peak MB | Edge found |\n|---|---|---|---|---|---|")
    speeds = []
    for name in names:
        done = subprocess.run([sys.executable, __file__, "--one", name], capture_output=True, text=True, check=True)
        weights, speed, megabytes, share = json.loads(done.stdout).values()
        speeds.append(speed)
        cells = (
            f"`{name}`",
            f"{weights:,}",
            f"{speed:,.0f}",
            f"{speed / speeds[0]:.2f}",
            f"{megabytes:,.0f}",
            f"{share:.0%}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def compare_paths() -> None:
    import keras

    from btprep.encoders import CausalConv

    bars = bp.synthetic.autocorrelated(30_000)
    for name, kind in {
        "causal_conv": CausalConv,
        **{name: OFFERED[name].load() for name in ("wavenet", "tcn")},
    }.items():
        encoders = kind(window=128), keras.Sequential([kind(window=128)])  # a container hides encode_series
        agents = [bp.Agent(bp.RecurrentPolicy(encoder=encoder, window=128), algorithm=bp.PPO()) for encoder in encoders]
        for _ in range(4):
            for agent in agents:
                agent.fit(bars, ROUND, progress=False)
        fast, slow = (statistics.median(agent.learning_curve["steps_per_second"].iloc[1:]) for agent in agents)
        print(
            f"{name}: {fast:,.0f} steps/s along the series, {slow:,.0f} per window, ratio {fast / slow:.1f}", flush=True
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--one", name]:
            print(json.dumps(measure(name)))
        case ["--paths"]:
            compare_paths()
        case names:
            print_table(names or MODELS)
