import gc
import os
import random

import pytest

# Most of a small agent's time goes on compiling, and XLA's older emitters take half as long over it. The code is still
# optimised: --xla_backend_optimization_level=0 would save a little more, but makes training nine times slower.
QUICK_TO_COMPILE = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true --xla_cpu_parallel_codegen_split_count=1"
)


def pytest_configure(config):
    """Child processes and notebooks inherit the flags. Slow tests, or XLA_FLAGS="", get XLA as users have it."""
    if "not slow" in config.option.markexpr:
        os.environ.setdefault("XLA_FLAGS", QUICK_TO_COMPILE)


def pytest_collection_finish():
    """Or each full collection would search all of TensorFlow's modules again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed_keras():
    """Keras takes its initial weights from Python's generator, and a test must not depend on those before it."""
    random.seed(0)
