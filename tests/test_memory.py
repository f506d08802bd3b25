import psutil
import pytest

from lightning_devguard.state import memory

V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)

    def lay_out(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return lay_out


def test_the_tightest_enclosing_limit_counts_and_idle_cache_is_free(cgroups):
    cgroups({"membership": "0::/job/step", "job/step/memory.max": "max", "job/step/memory.current": 100})
    cgroups({"job/memory.max": 1000, "job/memory.current": 700, "job/memory.stat": "anon 500\ninactive_file 150"})
    assert memory.available_bytes() == 450


@pytest.mark.parametrize(
    ("membership", "limit", "usage", "prefix"),
    [
        ("0::/", "memory.max", "memory.current", ""),
        ("4:memory:/", "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
    ],
)
def test_the_cache_of_a_dataset_that_is_read_again_is_free_too(cgroups, membership, limit, usage, prefix):
    cgroups({"membership": membership, limit: 3200, usage: 3150})
    cgroups({limit.rpartition(".")[0] + ".stat": f"{prefix}active_file 2700\n{prefix}inactive_file 50\nshmem 100"})
    assert memory.available_bytes() == 2800


def test_a_version_1_container_that_sees_its_group_as_the_root(cgroups):
    cgroups({"membership": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc"})
    cgroups({"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 900})
    cgroups({"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50"})
    assert memory.available_bytes() == 150


def test_usage_over_the_limit_leaves_nothing(cgroups):
    cgroups({"membership": "0::/", "memory.max": 1000, "memory.current": 1001})
    assert memory.available_bytes() == 0


@pytest.mark.parametrize("limited", [{}, {"membership": "4:memory:/", "memory/memory.limit_in_bytes": V1_UNLIMITED}])
def test_without_a_limit_the_machine_decides(cgroups, limited):
    cgroups({**limited, "memory/memory.usage_in_bytes": 900})
    assert 0 < memory.available_bytes() <= psutil.virtual_memory().total


def test_memory_given_back_since_the_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_STATUS", tmp_path / "status")
    assert memory.below_peak_bytes() == 0
    (tmp_path / "status").write_text("Name:\tpython\nVmHWM:\t  900 kB\nVmRSS:\t  600 kB\nThreads:\t1\n")
    assert memory.below_peak_bytes() == 300 * 1024
