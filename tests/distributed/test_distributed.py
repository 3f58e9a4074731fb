"""Ring attention in real processes on loopback. The checks themselves are in ranks.py."""

import subprocess
import sys

import pytest
import torch
from harness import ROOT, child_environment

from flash_ext.distributed import ring_attention

LOOPBACK = child_environment(GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize(
    ("checks", "size"),
    [
        ("results", 1),
        ("results+disagreements+models", 2),
        ("dropouts", 2),
        ("results+a_rank_dies", 3),
        ("results+work+subgroups", 4),
        pytest.param("on_vulkan", 2, marks=pytest.mark.vulkan),
    ],
)
@pytest.mark.long
def test_ranks(checks, size, tmp_path):
    script, store = ROOT / "tests/support/ranks.py", tmp_path / "store"
    processes = [
        subprocess.Popen(
            [sys.executable, script, checks, str(rank), str(size), store], env=LOOPBACK
        )
        for rank in range(size)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()


@pytest.mark.long
def test_the_example_under_torchrun():
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [
        sys.executable,
        *launch,
        ROOT / "examples/sequence_parallel.py",
        "--tokens=301",
        "--steps=8",
    ]
    lines = subprocess.run(
        command, env=LOOPBACK, stdout=subprocess.PIPE, text=True, check=True, timeout=300
    ).stdout.splitlines()
    losses = [float(line.split()[3].rstrip(",")) for line in lines if line.startswith("step")]
    assert any("gradients equal to one process's" in line for line in lines)
    assert losses[-1] < losses[0]


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(*[torch.ones(2, 2)] * 3)
