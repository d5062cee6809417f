"""Training speed as a ratio to sb3-contrib's RecurrentPPO, in alternating pairs, with start-up time given apart.

    make benchmark                       # sets the peer up in a virtual environment of its own
    python benchmarks/training.py PEER_PYTHON [--bars FILE] [--pairs 3]

btprep is timed through its installed command. Its rate covers every round after the first, which compiles, and its
start-up is the wall-clock time of a whole run of one round, from the command to the saved agent.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import btprep as bp

HERE = Path(__file__).parent
ROUND = 64 * 64
ROUNDS = {128: 60, 1024: 20}


def config_for(window: int, folder: Path) -> Path:
    text = (HERE / "benchmark.toml").read_text().replace("window = 128", f"window = {window}")
    path = folder / f"{window}.toml"
    path.write_text(text.replace("episode_bars = 1024", f"episode_bars = {max(1024, 2 * window)}"))
    return path


def train_command(bars: Path, window: int, steps: int, folder: Path) -> list[str]:
    options = {"--config": config_for(window, folder), "--steps": steps, "--test": 0, "--out": folder / "run"}
    return [sys.executable, "-m", "btprep", "train", str(bars), *(str(x) for pair in options.items() for x in pair)]


def time_btprep(bars: Path, window: int, rounds: int) -> tuple[float, float]:
    """The command's wall-clock seconds, and the seconds of its rounds after the first."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(train_command(bars, window, rounds * ROUND, Path(folder)), check=True, capture_output=True)
        wall = time.perf_counter() - began
        return wall, (ROUND / bp.load(Path(folder, "run")).learning_curve["steps_per_second"].iloc[1:]).sum()


def peer_rate(python: str, bars: Path, window: int) -> float:
    command = [python, str(HERE / "peer_recurrent_ppo.py"), str(bars), str(window)]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])


def compare(peer: str, bars: Path, window: int, pairs: int) -> None:
    ratios = []
    for _ in range(pairs):
        ours = (ROUNDS[window] - 1) * ROUND / time_btprep(bars, window, ROUNDS[window])[1]
        theirs = peer_rate(peer, bars, window)
        ratios.append(ours / theirs)
        print(f"window {window}: btprep {ours:,.0f} steps/s, peer {theirs:,.0f}, ratio {ratios[-1]:.1f}", flush=True)
    start_up = time_btprep(bars, window, rounds=1)[0]
    print(
        f"window {window}: median ratio {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}); "
        f"start-up {start_up:.1f} s"
    )


def write_bars(count: int, path: Path) -> Path:
    bp.synthetic.autocorrelated(count, volatility=1e-4).to_csv(path, sep=";", header=False, date_format="%Y%m%d %H%M%S")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", help="a Python that has sb3-contrib and gym-trading-env")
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
