import gc
import random

import pytest


def pytest_collection_finish():
    """Or each full collection would search all of TensorFlow's modules again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed_keras():
    """Keras takes its initial weights from Python's generator, and a test must not depend on those before it."""
    random.seed(0)
