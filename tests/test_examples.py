import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from strategy_cases import same_bits

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
ON_LOOPBACK = ["--local-addr=127.0.0.1"]


def figures(name, *arguments, launcher=(), lines=""):
    """The decimal numbers that an example prints, in the lines that start with `lines`."""
    command = [sys.executable, *launcher, ROOT / "examples" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    text = " ".join(line for line in result.stdout.splitlines() if line.startswith(lines))
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_add_classes():
    _, unknown, old, new = figures("add_classes.py")
    assert (unknown, min(old, new) > 0.95) == (0, True)


def test_merge_shards():
    merged, difference = figures("merge_shards.py")
    assert (merged > 0.95, difference) == (True, 0)


def test_plain_loop():
    naive, ewc = figures("plain_loop.py")
    assert ewc < naive - 0.1


def test_mixed_precision():
    assert figures("mixed_precision.py")[0] > 0.95


def test_cuda_graph():
    assert figures("cuda_graph.py")[0] > 0.95


def test_lightning_trainer():
    assert figures("lightning_trainer.py")[0] > 0.95


@pytest.mark.deep
def test_distributed_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher, last = [*TORCHRUN, *ON_LOOPBACK], "task2-rank1.pt"
    assert figures("distributed.py", tmp_path, launcher=launcher)[0] > 0.95
    unbroken = torch.load(tmp_path / last, weights_only=True)
    (tmp_path / last).unlink()
    figures("distributed.py", tmp_path, launcher=launcher)
    assert same_bits(torch.load(tmp_path / last, weights_only=True), unbroken)


@pytest.mark.deep
def test_sharded_resumes_on_more_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    two, three = ([*TORCHRUN, *ON_LOOPBACK, f"--nproc-per-node={count}"] for count in (2, 3))
    assert figures("sharded.py", tmp_path, "2", launcher=two)[0] < 0.9
    saved = (tmp_path / "task1/strategy/.metadata").read_bytes()
    assert figures("sharded.py", tmp_path, launcher=three)[0] > 0.92  # Plain training: under 0.9.
    assert (tmp_path / "task1/strategy/.metadata").read_bytes() == saved


def test_transformer():
    files = ROOT / "docs/background/strategies.md", ROOT / "csrc/qp/solver.h"
    _, before, _, after = figures("transformer.py", *files, lines="after ")
    assert after < before - 0.1
