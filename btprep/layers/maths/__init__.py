"""The pure functions under the layers. Tensors are `[B, N, C]` unless a docstring says otherwise."""
