"""Reading, checking, splitting and generating bars. Nothing here loads TensorFlow."""
