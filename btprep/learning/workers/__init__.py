"""Acting in training, on bars or in Gymnasium environments. Worker processes import this without TensorFlow."""
