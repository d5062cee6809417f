import random

import pytest


@pytest.fixture(autouse=True)
def _seed_keras():
    """Keras takes its initial weights from Python's generator, and a test must not depend on those before it."""
    random.seed(0)
