"""Train recurrent trading agents on price bars, with the preprocessing inside the model."""

import os

__version__ = "0.1.0"

# Read once, as TensorFlow loads. A level that the user has set stands.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
