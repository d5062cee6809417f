"""Trains one supervised forecaster on windows and on segments, and prints a Markdown table.

    python benchmarks/forecaster.py

Both ways have the same features, the same encoder and as many labels in a batch. Returns have a lag-one correlation
of 0.3, which is therefore the best that a forecast can reach on unseen bars.
"""

import time

import btprep as bp
from btprep.encoders import CausalConv
from btprep.layers import AlongSeries, Features, ForecastData

import keras  # isort: skip  (after btprep, which quietens TensorFlow)

FEATURES = ["zscore(log_returns(close), 256)", "(close - sma(close, [4, 16, 64, 256])) / std(close, 256)"]
WINDOW, LABELS_IN_A_BATCH, STRETCH, BATCHES = 128, 512, 128, 60


def train(stretch: int | None, xla: bool) -> tuple[float, float]:
    """Labels per second once warm, and the correlation of forecasts with unseen labels."""
    keras.utils.set_random_seed(0)
    bars, unseen = bp.split(bp.synthetic.autocorrelated(50_000, correlation=0.3), test=0.1)
    features = Features(FEATURES, ["close"])
    data = ForecastData(features, window=WINDOW, target="1000 * log_returns(close)", stretch=stretch)
    encoder = CausalConv(window=WINDOW, filters=32)
    layers = [features, keras.layers.Cropping1D((data.lead_in, 0)), AlongSeries(encoder) if stretch else encoder]
    model = keras.Sequential([data.input(), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.003), "mse", jit_compile=xla)

    batches = data.training(bars, batch_size=LABELS_IN_A_BATCH // (stretch or 1)).take(BATCHES)
    model.fit(batches, verbose=0, shuffle=False)
    start = time.perf_counter()
    model.fit(batches, verbose=0, shuffle=False)
    speed = BATCHES * LABELS_IN_A_BATCH / (time.perf_counter() - start)
    return speed, data.predict(model, unseen, bars).corrwith(data.labels(unseen, bars)).item()


def main() -> None:
    print("| Input | XLA | Labels/s | Times windows | Correlation on unseen bars |\n|---|---|---|---|---|")
    for xla in (False, True):
        results = {"windows": train(None, xla), f"stretches of {STRETCH}": train(STRETCH, xla)}
        for name, (speed, correlation) in results.items():
            ratio = speed / results["windows"][0]
            print(f"| {name} | {'yes' if xla else 'no'} | {speed:,.0f} | {ratio:.1f} | {correlation:.2f} |", flush=True)


if __name__ == "__main__":
    main()
