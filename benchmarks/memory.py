"""Memory of `btprep train` on a million bars, at both windows: its peak, and its growth over the run's second half.

python benchmarks/memory.py
"""

import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from training import ROUND, train_command, write_bars

ROUNDS = {128: 300, 1024: 100}


def watch(command: list[str]) -> list[float]:
    """Resident megabytes, twenty times a second."""
    samples = []
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            samples.append(process.memory_info().rss / 1e6)
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return samples


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bars = write_bars(1_000_000, Path(scratch, "bars.csv"))
        for window, rounds in ROUNDS.items():
            with tempfile.TemporaryDirectory() as folder:
                samples = watch(train_command(bars, window, rounds * ROUND, Path(folder)))
            half, late = samples[len(samples) // 2], samples[len(samples) * 9 // 10]
            print(f"window {window}: peak {max(samples):,.0f} MB; {half:,.0f} half way, {late:,.0f} at nine tenths")


if __name__ == "__main__":
    main()
