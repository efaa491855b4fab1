"""The limits of containers and Slurm jobs, in the files that the kernel shows."""

import pytest

from lockstep.executor.memory.cgroups import spare_bytes

SLURM = {
    "job/memory.max": "1000\n",
    "job/memory.stat": "anon 300\nfile 650\n",
    "job/task/memory.max": "max\n",
    "job/task/memory.stat": "anon 100\nfile 0\n",
}
DOCKER_1 = {"memory/memory.limit_in_bytes": "500\n", "memory/memory.stat": "rss 1\ntotal_rss 200\n"}


@pytest.mark.parametrize(
    ("listing", "files", "spare"),
    [
        ("0::/job/task\n", SLURM, [700]),
        ("0::/\n", {"memory.max": "400\n", "memory.stat": "anon 150\n"}, [250]),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n", DOCKER_1, [300]),
        ("0::/user.slice\n", {}, []),
    ],
)
def test_each_limit_above_the_process_counts(tmp_path, listing, files, spare):
    for name, text in (files | {"listing": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(spare_bytes(tmp_path / "listing", tmp_path)) == spare
