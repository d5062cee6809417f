"""How the time and memory of `btprep train` grow at ten times the bars, the window and the environments.

python benchmarks/growth.py
"""

import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from training import UNROLL, rate_of, train_command, write_bars

CASES = {  # bars, window, environments, rounds
    "The benchmark": (100_000, 128, 64, 200),
    "Ten times the bars": (1_000_000, 128, 64, 200),
    "Ten times the window": (100_000, 1280, 64, 30),
    "Ten times the environments": (100_000, 128, 640, 20),
}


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


def measure(count: int, window: int, envs: int, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), rounds * envs * UNROLL
        command = train_command(write_bars(count, folder / "bars.csv"), window, steps, folder, envs)
        began, samples, ended = time.perf_counter(), watch(command), time.perf_counter()
        step = 1 / rate_of(folder)
    late = [samples[len(samples) * tenths // 10] for tenths in (7, 9)]
    return f"{step * 1e6:.0f} | {ended - began - steps * step:.0f} | {max(samples):,.0f} | {late[1] - late[0]:+,.0f}"


def main() -> None:
    print("| Run | Microseconds a step | Other seconds | Peak MB | MB gained late in the run |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        print(f"| {name} | {measure(*case)} |", flush=True)


if __name__ == "__main__":
    main()
