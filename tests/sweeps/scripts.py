"""One sweep, here and on a Ray cluster, of whichever agent the user's module `my_parts` makes."""

import json

from tests.sweeps.processes import run_script

START = """
import json, os, sys, threading, time
from pathlib import Path
import btprep as bp

sys.dont_write_bytecode = True
import my_parts

bars = bp.synthetic.autocorrelated(1500, correlation=0.6, volatility=0.01)
options = {"settings": {"rate": [0.001, 0.02]}, "folds": bp.Folds(2, gap=10), "seeds": [5], "steps": 640, "out": "out"}
"""

LOCAL = "bp.sweep(bars, my_parts.make_agent, jobs=1, **options)"

TWO_NODES = """
import socket
assert [name for _, name in socket.if_nameindex()] == ["lo"]
import ray
from ray.cluster_utils import Cluster

os.remove(my_parts.__file__)  # so no worker can import it
HERE = os.getcwd()

def make_agent(seed, rate):
    if os.path.exists(f"{HERE}/out/sweep.json") and ray.get_runtime_context().get_node_id() == DOOMED:
        Path(HERE, "caught").touch()
        time.sleep(3600)
    return my_parts.make_agent(seed, rate)

def lose_the_node():
    while not (Path("caught").exists() and any(Path("out").glob("trials/*.zip"))):
        time.sleep(0.05)
    cluster.remove_node(node, allow_graceful=False)

small = {"num_cpus": 1, "object_store_memory": 10**8, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=small)
try:
    node = cluster.add_node(**small)
    ADDRESS, DOOMED = cluster.address, node.node_id
    threading.Thread(target=lose_the_node, daemon=True).start()
    bp.sweep(bars, make_agent, ray=ADDRESS, **options)
    assert not ray.is_initialized()

    from tests.sweeps.fakes import Follower
    ray.init(ADDRESS)  # a session of the user's own stays open
    assert bp.sweep(bars, Follower, folds=1, seeds=1, ray=True, out="fake").verdict.edge
    assert ray.is_initialized()
    ray.shutdown()
finally:
    cluster.shutdown()

try:
    bp.sweep(bars, Follower, ray=ADDRESS, out="too_late")
except bp.ConfigError as error:
    print(error)
"""


def run(text, folder, parts, **options):
    """The sweep's summary, and what the script printed."""
    folder.mkdir(exist_ok=True)
    (folder / "my_parts.py").write_text(parts)
    printed = run_script(START + text, folder, **options)
    return json.loads((folder / "out/summary.json").read_text()), printed


def assert_a_lost_node_changes_nothing(folder, parts, local_summary):
    summary, printed = run(TWO_NODES, folder, parts, isolated=True)
    assert (folder / "caught").exists()
    assert (summary, summary["failed"]) == (local_summary, 0)
    assert "Cannot join the Ray cluster" in printed  # once it has gone
