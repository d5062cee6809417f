"""Ready-made models, one a file, built on btprep's public API alone."""

import btprep.encoders  # noqa: F401  (it refuses a Keras on another backend, with the way out)
