"""An agent as one ONNX file: `export` writes and checks it, and `model` trades with it, without TensorFlow."""
