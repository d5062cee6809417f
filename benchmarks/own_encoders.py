"""How much of a strong pattern PPO finds behind small, plain Keras encoders, seed by seed.

    python benchmarks/own_encoders.py [--seeds 10] [--no-skip-connection] [NAME ...]

Each agent has a window of 11 and a GRU of 24, and trains for 200,000 steps on returns with a lag-one correlation of
-0.3, with no fee. Its score is its log return on unseen bars, over that of the rule that goes against the last return.
"""

import argparse

import keras
import numpy as np
from keras import layers

import btprep as bp

ENCODERS = {
    "separable": lambda: [layers.SeparableConv1D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(16)],
    "dense": lambda: [layers.Flatten(), layers.Dense(16, activation="relu")],
    "pooled": lambda: [layers.Conv1D(8, 3, activation="relu"), layers.GlobalAveragePooling1D()],
}


def share_found(name: str, seed: int, skip_connection: bool = True) -> float:
    bars = bp.synthetic.autocorrelated(70_000, correlation=-0.3, seed=seed + 10)
    train, test = bp.split(bars, test=2 / 7)
    encoder = keras.Sequential(ENCODERS[name]())
    policy = bp.RecurrentPolicy(encoder=encoder, window=11, cell="gru", units=24, skip_connection=skip_connection)
    agent = bp.Agent(policy, bp.Market(fee=0), bp.PPO(), seed=seed).fit(train, 200_000, progress=False)
    returns = np.log(bars["close"]).diff()
    best = (-np.sign(returns).shift() * returns)[test.index[1:]].sum()
    return float(np.log1p(agent.backtest(test, history=train).total_return) / best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ENCODERS), help=f"any of {', '.join(ENCODERS)}")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--skip-connection", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for name in options.names:
        shares = [share_found(name, seed, options.skip_connection) for seed in range(options.seeds)]
        print(f"{name:10} median {np.median(shares):.0%}, worst {min(shares):.0%}:", *(f"{x:.0%}" for x in shares))


if __name__ == "__main__":
    main()
