from types import SimpleNamespace

import pytest

from btprep._runtime import limits
from btprep._runtime.settings import require_memory
from btprep.errors import ConfigError
from btprep.sweeps.pools import default_jobs

GB = 10**9
NEWER = {
    "self": "0::/outer/inner\n",
    "outer/cpu.max": "250000 100000\n",
    "outer/inner/cpu.max": "max 100000\n",
    "outer/memory.max": "max\n",
    "outer/inner/memory.max": 4 * GB,
    "outer/inner/memory.current": 3 * GB,
    "outer/inner/memory.stat": f"anon 5\ninactive_file {GB}\n",
}
OLDER = {  # as in a container, whose own group is mounted as the root
    "self": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "cpu,cpuacct/cpu.cfs_quota_us": 250_000,
    "cpu,cpuacct/cpu.cfs_period_us": 100_000,
    "memory/memory.limit_in_bytes": 4 * GB,
    "memory/memory.usage_in_bytes": 3 * GB,
    "memory/memory.stat": f"total_inactive_file {GB}\n",
}
UNLIMITED = OLDER | {"cpu,cpuacct/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63}


@pytest.mark.parametrize(("files", "cores", "free"), [(NEWER, 3, 2), (OLDER, 3, 2), (UNLIMITED, 64, 99), ({}, 64, 99)])
def test_a_containers_limits_count_for_sweeps_and_the_memory_check(files, cores, free, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(limits, "MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(limits, "GROUPS", tmp_path)
    monkeypatch.setattr(limits, "visible_cores", lambda: 64)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=99 * GB))
    assert (limits.usable_cores(), default_jobs()) == (cores, min(cores, int(free / 1.5)))  # a worker takes 1.5 GB
    with pytest.raises(ConfigError, match=f"but {free}.0 GB is free"):
        require_memory(100 * GB, "It", "")
