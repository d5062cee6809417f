"""The Gymnasium environments, which `import btprep` registers. They load TensorFlow only for expressions."""
