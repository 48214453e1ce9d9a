"""A model that is too large for memory is refused, and one that fits is not."""

import errno
import os

import pytest
import torch
from support import PAIRS, TINY, cli, theirs

import cmc
from cmc.models import memory
from cmc.models.errors import ModelError

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
MACHINE = {"proc/meminfo": "MemTotal:  1000 kB\nMemFree: 1 kB\nCached: 700 kB\nAnonPages: 200 kB\nShmem: 50 kB\n"}
SWAP = {"proc/meminfo": MACHINE["proc/meminfo"] + "SwapFree: 100 kB\n"}
JOB = {  # the limit is on the parent, and its cached files can be dropped
    "proc/self/cgroup": "0::/job/step\n",
    f"{V2}/job/step/memory.max": "max\n",
    f"{V2}/job/memory.max": "9000\n",
    f"{V2}/job/memory.stat": "anon 1000\nfile 7000\nshmem 500\n",
}
CONTAINER = {  # its own cgroup is mounted as the root
    "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n",
    f"{V1}/memory.limit_in_bytes": "9000\n",
    f"{V1}/memory.stat": "cache 7000\ntotal_rss 1000\n",
}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """Writes the files that the kernel would show."""
    monkeypatch.setattr(memory, "_ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({}, float("inf")),
        (MACHINE, 750 * 1024),
        (SWAP, 850 * 1024),
        (MACHINE | JOB, 7500),
        (SWAP | JOB, 7500 + 100 * 1024),
        (SWAP | JOB | {f"{V2}/job/memory.swap.max": "0\n"}, 7500),
        (MACHINE | CONTAINER, 8000),
        (SWAP | CONTAINER | {f"{V1}/memory.memsw.limit_in_bytes": "9500\n"}, 8500),
    ],
)
def test_the_room_follows_the_machine_and_its_cgroups(linux, files, room):
    linux(files)
    assert memory.host_room() == room


def test_a_model_is_refused_only_if_its_weights_cannot_fit(linux, tmp_path):
    size = sum(weight.nbytes for weight in theirs(TINY).parameters())
    linux({"proc/self/cgroup": "0::/\n", f"{V2}/memory.max": str(size)})
    assert cmc.load(TINY, device="cpu", dtype="float32").decoder.dtype == torch.float32
    linux({f"{V2}/memory.max": str(int(0.9 * size))})
    flags = ["--model", TINY, "--pairs", PAIRS, "--device", "cpu", "--dtype", "float32", "--out", tmp_path / "run"]
    assert "does not fit in memory on cpu: its weights take" in cli("attribute", *flags)
    assert cmc.load(TINY, device="cpu", dtype="bfloat16").decoder.dtype == torch.bfloat16


def test_batches_shrink_to_the_room_that_is_left(linux):
    linux({"proc/meminfo": "MemTotal: 100000 kB\n"})
    assert memory.default_budget(torch.device("cpu")) == 0.6 * 100000 * 1024


@pytest.mark.parametrize(
    "failure",
    [
        MemoryError(),
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
        RuntimeError("unable to mmap 9 bytes from file <a>: Cannot allocate memory (12)"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    ],
)
def test_a_failed_allocation_while_loading_gives_cause_and_remedy(monkeypatch, failure):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr("cmc.models.checkpoint.safe_open", fail)
    with pytest.raises(ModelError, match=r"does not fit in memory.*smaller model") as refused:
        cmc.load(TINY)
    assert refused.value.__context__ is None  # which would keep the loaded weights alive
