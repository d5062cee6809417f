import gc
import os
import random
import subprocess
import sys
import tempfile

import filelock
import pytest

# Most of a small agent's time goes on compiling, and XLA's older emitters take half as long over it. The code is still
# optimised: --xla_backend_optimization_level=0 would save a little more, but makes training nine times slower.
QUICK_TO_COMPILE = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true --xla_cpu_parallel_codegen_split_count=1"
)

# Equal graphs share a compilation within a process, which keeps only the last few dozen. So the files of each group,
# whose agents have the same sizes and markets, run one after another on one worker.
GROUPS = {
    "small agents": (  # helpers.small_agent and SMALL_CONFIG
        "tests/cli/test_train.py",
        "tests/cli/test_report.py",
        "tests/cli/test_markets.py",
        "tests/learning/test_validation.py",
        "tests/runtime/test_gradients.py",
        "tests/test_agent.py",
        "tests/learning/test_own_algorithm.py",
        "tests/learning/test_acting.py",
        "tests/strategies/test_classes.py",
    ),
    "live agents": ("tests/live/", "tests/cli/test_predict.py", "tests/evaluation/test_several_assets.py"),
}

# The notebooks of two main uses run in `make test`, and the others in `make test-slow`.
QUICK_NOTEBOOKS = {"quick_start", "preprocessor_and_encoder"}


def pytest_configure(config):
    """Child processes and notebooks inherit the flags. Slow tests, or XLA_FLAGS="", get XLA as users have it."""
    if "not slow" in config.option.markexpr:
        os.environ.setdefault("XLA_FLAGS", QUICK_TO_COMPILE)
    if "BTPREP_CACHE" not in os.environ:  # the workers share one that starts empty, and the user's is left alone
        cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        os.environ["BTPREP_CACHE"] = cache.name
        config.add_cleanup(cache.cleanup)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """For `--dist loadgroup`. The groups are long, so they go first. Any other file is a group of its own."""
    paths = [(path, group) for group, paths in GROUPS.items() for path in paths]
    places = {}
    for item in items:
        found = ((place, group) for place, (path, group) in enumerate(paths) if item.nodeid.startswith(path))
        places[item], group = next(found, (len(paths), item.nodeid.partition("::")[0]))
        item.add_marker(pytest.mark.xdist_group(group))
        if item.path.suffix == ".ipynb" and item.path.stem not in QUICK_NOTEBOOKS:
            item.add_marker(pytest.mark.slow)
    items.sort(key=places.get)


def pytest_collection_finish():
    """Or each full collection would search all of TensorFlow's modules again."""
    gc.freeze()


@pytest.fixture(scope="session")
def wheel_environment(request, tmp_path_factory, worker_id):
    """Install the checkout's wheel in a new virtual environment, once for all the workers, and return its folder."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "wheel"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (folder / "ready").exists():
            run_apart(sys.executable, "-m", "build", "--outdir", folder, request.config.rootpath)
            run_apart(sys.executable, "-m", "venv", folder / "env")
            (wheel,) = folder.glob("*.whl")
            run_apart(folder / "env" / "bin" / "pip", "install", "--quiet", f"{wheel}[onnx]", "arch")
            (folder / "ready").touch()
    return folder / "env"


@pytest.fixture
def from_wheel(wheel_environment, tmp_path):
    """Return a function that runs a program of that environment in `tmp_path`, and returns what it prints."""
    return lambda program, *arguments, **options: run_apart(
        wheel_environment / "bin" / program, *arguments, cwd=tmp_path, **options
    )


def run_apart(*command, **options):
    """Run a command that cannot import from the checkout, and return what it prints."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"MPLBACKEND": "agg"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _seed_keras():
    """Keras takes its initial weights from Python's generator, and a test must not depend on those before it."""
    random.seed(0)
