"""Ready-made models, one a file, built on btprep's public API alone."""
