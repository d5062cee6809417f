"""Scripts run as a user runs them, and a network in which Ray can reach nothing."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 400  # seconds; only a fault takes them
# `ip link set lo up`, for machines that lack that command.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""
WITH_LOOPBACK = [sys.executable, "-c", LOOPBACK_UP]

# It has no `if __name__ == "__main__"`, and seed 1's trials hang until the file "go" exists.
STALLING = """
import os, sys, time
from pathlib import Path
import btprep as bp
from tests.sweeps.fakes import BARS, Follower

class Stalling(Follower):
    def backtest(self, bars, history):
        with Path(HERE, "calls").open("a") as calls:
            calls.write(str(self.seed))
        while self.seed == 1 and not Path(HERE, "go").exists():
            time.sleep(0.05)
        return super().backtest(bars, history)

HERE = os.getcwd()
try:
    result = bp.sweep(BARS, Stalling, folds=2, seeds=2, jobs=2, out="out", ray="ray" in sys.argv)
except KeyboardInterrupt:
    import psutil
    sys.exit(f"left: {psutil.Process().children(recursive=True)}")
"""


@cache
def _isolating_command():
    for flags in (["--net"], ["--net", "--map-root-user"]):
        with suppress(OSError):
            if not subprocess.run(["unshare", *flags, *WITH_LOOPBACK, "true"], capture_output=True).returncode:
                return ["unshare", *flags, *WITH_LOOPBACK]
    return None


@contextmanager
def script(text, folder, *arguments, isolated=False):
    """A running Python script. If `isolated`, it is in a network namespace that has only loopback."""
    if isolated and not _isolating_command():
        pytest.skip("Ray probes outside addresses as it starts, and no network namespace can be made here.")
    (folder / "script.py").write_text(text)
    command = [*(_isolating_command() if isolated else []), sys.executable, "script.py", *arguments]
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's sockets need a short path
        ray = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        env = os.environ | ray | {"RAY_TMPDIR": short, "PYTHONPATH": str(ROOT)}
        with (folder / "output").open("w") as output:
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, process_group=0)
        try:
            yield process
        finally:
            for left in processes_of(folder):
                with suppress(psutil.NoSuchProcess):
                    left.kill()
            process.wait()


def run_script(text, folder, *arguments, isolated=False):
    with script(text, folder, *arguments, isolated=isolated) as process:
        assert process.wait(PATIENCE) == 0, (folder / "output").read_text()
    return (folder / "output").read_text()


def processes_of(folder):
    """All that the script in this folder started, even those that it has orphaned."""
    return [x for x in psutil.process_iter(["cwd"]) if x.info["cwd"] == str(folder.resolve()) and x.pid != os.getpid()]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def stalled_sweep(folder, *arguments, isolated=False):
    """Two of its trials have finished, and two hang."""
    with script(STALLING, folder, *arguments, isolated=isolated) as process:
        (calls := folder / "calls").touch()
        wait_until(lambda: process.poll() or len(calls.read_text()) == 4)
        wait_until(lambda: process.poll() or len(list(folder.glob("out/trials/*.zip"))) == 2)
        assert process.poll() is None, (folder / "output").read_text()
        yield process


def assert_ctrl_c_is_clean(folder, *arguments, isolated=False):
    with stalled_sweep(folder, *arguments, isolated=isolated) as process:
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        process.wait(PATIENCE)
        assert not (left := processes_of(folder)), [x.cmdline() for x in left]
    assert (folder / "output").read_text().splitlines()[-1] == "left: []"
    assert "Traceback" not in (folder / "output").read_text()

    (folder / "go").touch()
    (folder / "calls").unlink()
    run_script(STALLING, folder)
    assert (folder / "calls").read_text() == "11"
