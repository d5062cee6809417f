"""Training speed as a ratio to two peers, in alternating runs, and as a share of the machine's matrix-multiply rate.

    make benchmark                       # sets the peers up in a virtual environment of their own
    python benchmarks/training.py PEER_PYTHON [--bars FILE] [--pairs 3]

btprep is timed through its installed command. Its rate covers every round after the first, which compiles.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import btprep as bp

HERE = Path(__file__).parent
ENVS, UNROLL, EPOCHS, FEATURES, FILTERS, UNITS = 64, 64, 4, 8, 32, 64  # as in benchmark.toml
ROUND = ENVS * UNROLL
ROUNDS = {128: 60, 1024: 20}
PEERS = {"JAX": "peer_jax_ppo.py", "RecurrentPPO": "peer_recurrent_ppo.py"}


def train_command(bars: Path, window: int, steps: int, folder: Path, envs: int = ENVS) -> list[str]:
    text = (HERE / "benchmark.toml").read_text().replace("window = 128", f"window = {window}")
    text = text.replace("episode_bars = 1024", f"episode_bars = {max(1024, 2 * window)}")
    (folder / "config.toml").write_text(text.replace(f"envs = {ENVS}", f"envs = {envs}"))
    options = {"--config": folder / "config.toml", "--steps": steps, "--test": 0, "--out": folder / "run"}
    return [sys.executable, "-m", "btprep", "train", str(bars), *(str(x) for pair in options.items() for x in pair)]


def rate_of(folder: Path) -> float:
    """Steps a second in the run that `train_command` saved, after its first round."""
    return statistics.harmonic_mean(bp.load(folder / "run").learning_curve["steps_per_second"].iloc[1:])


def our_rate(bars: Path, window: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        subprocess.run(train_command(bars, window, ROUNDS[window] * ROUND, Path(name)), check=True, capture_output=True)
        return rate_of(Path(name))


def peer_rate(python: str, script: str, bars: Path, window: int) -> float:
    command = [python, str(HERE / script), str(bars), str(window)]
    plain = {name: x for name, x in os.environ.items() if "XLA_FLAGS" not in name}  # which `import btprep` has set
    return float(subprocess.run(command, check=True, capture_output=True, text=True, env=plain).stdout.split()[-1])


def flops_in_a_step(window: int) -> float:
    """Of the matmuls alone: a forward pass to act, and in each epoch another and a backward pass worth two."""
    spans = [2**level for level in range(1, window.bit_length())]
    positions = [min(window + UNROLL - span, UNROLL * window // span) for span in spans]
    first, others = positions[0] * 2 * FEATURES * FILTERS, sum(positions[1:]) * 2 * FILTERS * FILTERS
    core = UNROLL * ((FILTERS + 8 + UNITS) * 4 * UNITS + UNITS * 4)  # 8 inputs describe the account
    return 2 * ((first + others + core) * (1 + 3 * EPOCHS) - first * EPOCHS) / UNROLL  # the features need no gradient


def matmul_rate() -> float:
    """NumPy's float32 operations a second on all cores, at the best of five."""
    x = np.ones((2048, 2048), np.float32)
    seconds = min(timeit.repeat(lambda: x @ x, number=1, repeat=5))
    time.sleep(1)  # its threads spin for a while
    return 2 * 2048**3 / seconds


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(python: str, bars: Path, window: int, pairs: int) -> None:
    """Each of our runs lies between a run of each peer."""
    runs = []
    for _ in range(pairs):
        run = {"JAX": peer_rate(python, PEERS["JAX"], bars, window), "btprep": our_rate(bars, window)}
        run["GFLOPS"] = matmul_rate() / 1e9
        runs.append(run | {"RecurrentPPO": peer_rate(python, PEERS["RecurrentPPO"], bars, window)})
        print(f"window {window}:", ", ".join(f"{name} {value:,.0f}" for name, value in runs[-1].items()), flush=True)
    for peer in PEERS:
        print(f"window {window}: {spread([run['btprep'] / run[peer] for run in runs], '.1f')} times {peer}")
    shares = [run["btprep"] * flops_in_a_step(window) / run["GFLOPS"] / 1e9 for run in runs]
    print(f"window {window}: {spread(shares, '.0%')} of the matrix-multiply rate")


def write_bars(count: int, path: Path) -> Path:
    bp.synthetic.autocorrelated(count, volatility=1e-4).to_csv(path, sep=";", header=False, date_format="%Y%m%d %H%M%S")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", help="a Python that has jax, optax, sb3-contrib and gym-trading-env")
    parser.add_argument("--bars", type=Path, help="a HistData minute file; the default is 31,500 synthetic bars")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--windows", type=int, nargs="+", choices=ROUNDS, default=list(ROUNDS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bars = arguments.bars or write_bars(31_500, Path(folder, "bars.csv"))
        for window in arguments.windows:
            compare(arguments.peer, bars, window, arguments.pairs)


if __name__ == "__main__":
    main()
