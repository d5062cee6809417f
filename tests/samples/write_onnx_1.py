"""Writes an ONNX export of format 1: `python -m tests.samples.write_onnx_1 FOLDER`.

Its agent is that of `write_trader_3`, so `tests/live/test_onnx.py` holds every later release to that sample's figures.
"""

import sys
from pathlib import Path

from tests.samples.write_trader_3 import make_agent

if __name__ == "__main__":
    make_agent().export(Path(sys.argv[1], "model.onnx"), symbols=["a", "b", "c"])
