"""Runs a test file's jobs on several processes: over gloo on loopback, or over NCCL with --cuda."""

import datetime
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def results_of(file, size, folder, on_gpus=False):
    """Runs `file`, which calls `work`. `results(job, *arguments)` then gives each rank's."""
    if on_gpus and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    tests = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    variables = {"PYTHONPATH": os.pathsep.join(tests), "OMP_NUM_THREADS": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # Trainers only look for them.
    workers = [
        subprocess.Popen(
            [sys.executable, file, folder, *["--cuda"] * on_gpus],
            env=os.environ | variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(size)
    ]
    assert [worker.wait() for worker in workers] == size * [0]
    paths = [folder / f"{rank}-of-{size}.pt" for rank in range(size)]
    by_rank = [torch.load(path, "cpu", weights_only=True) for path in paths]
    return lambda job, *arguments: [results[job.__name__, *arguments] for results in by_rank]


def work(jobs_for):
    """`jobs_for(size)` lists jobs with their arguments. Each job is first given the rank."""
    rank, size, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[1]
    warnings.simplefilter("ignore")
    os.chdir(folder)
    backend = "nccl" if "--cuda" in sys.argv else "gloo"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store, limit = f"file://{folder}/store-{size}", datetime.timedelta(seconds=60)
    dist.init_process_group(backend, store, limit, world_size=size, rank=rank)
    results = {(job.__name__, *rest): job(rank, *rest) for job, *rest in jobs_for(size)}
    torch.save(results, f"{rank}-of-{size}.pt")
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5)  # Python may abort if it exits while gloo's threads still hold tensors.


def error_of(call):
    try:
        call()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return ""
