"""The logic of bench/gpu_check.py and bench/gpu_crossover.py, with small programs for steps."""

import importlib
import os
import re
import sys
import time

import pytest
import torch
from emulation import ROOT, TINY, emulated
from filelock import FileLock
from helpers import run_python

from fastcl.ops import _extension, _guard


def from_bench(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "bench")
        return importlib.import_module(name)


check, crossover = from_bench("gpu_check"), from_bench("gpu_crossover")
Stage, Step = check.Stage, check.Step
NOTHING = Stage(0, ())


def python(title, code, **options):
    return Step(title, (sys.executable, "-c", code), **options)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the program on these stages. Returns its exit status, its summary and its report."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6), (9, 0)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")

    def run(*stages, argv=("--output", str(tmp_path / "new/folder")), on_two=NOTHING):
        monkeypatch.setattr(check, "STAGES", stages)
        monkeypatch.setattr(check, "ON_TWO_GPUS", on_two)
        with pytest.raises(SystemExit) as ending:
            check.main(argv)
        text = (tmp_path / ("new/folder" if argv else "") / "gpu-report.md").read_text()
        return ending.value.code, dict(re.findall(r"\| (.+) \| (.+) \| \d+ \|", text)), text

    return run


def test_goes_on_after_a_failure_and_a_crash(run):
    status, summary, text = run(
        Stage(60, (python("fails", "raise SystemExit('no nvcc')"),)),
        Stage(60, (python("crashes", "import os; os.kill(os.getpid(), 9)"), python("next", ""))),
        Stage(60, (python("last", r"import os; os.write(1, b'caf\xe9')"),)),
    )
    assert status == 1
    assert summary == {"fails": "FAILED", "crashes": "FAILED", "next": "passed", "last": "passed"}
    for part in ("# fastcl on Some GPU", "no nvcc", "exit status was -9", "caf"):
        assert part in text


def test_builds_for_each_kind_of_gpu_and_reports_into_the_checkout(run, monkeypatch, tmp_path):
    monkeypatch.setattr(check, "ROOT", tmp_path)
    code = "import os; print(*map(os.getenv, ['FASTCL_BUILD', 'TORCH_CUDA_ARCH_LIST', 'OWN']))"
    status, _, text = run(Stage(60, (python("step", code, variables=(("OWN", "1"),)),)), argv=[])
    assert status == 0
    assert "cuda 8.6 9.0 1" in text


def test_a_hung_step_and_its_child_end_before_the_next_stage(run, tmp_path):
    lock = tmp_path / "lock"
    child = f"import fcntl, time; fcntl.flock(f := open('{lock}', 'w'), fcntl.LOCK_EX)"
    child += "; print('locked'); time.sleep(60)"
    hangs = python(
        "hangs", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    )
    start = time.monotonic()
    status, summary, text = run(Stage(2, (hangs,)), Stage(60, (python("later", ""),)))
    assert time.monotonic() - start < 30
    assert (status, summary) == (1, {"hangs": "FAILED", "later": "passed"})
    assert "locked\n\nIt ran out of time." in text
    with FileLock(lock, timeout=5) as free:
        assert free.is_locked


def test_a_stage_gets_the_time_that_others_left_and_sees_their_report(run, tmp_path):
    code = (
        f"import time; time.sleep(0.2); print(open('{tmp_path}/new/folder/gpu-report.md').read())"
    )
    status, _, text = run(Stage(60, (python("quick", ""),)), Stage(0, (python("slow", code),)))
    assert status == 0
    assert re.search(r"## slow: passed.*quick \| passed.*slow \| not run", text, re.DOTALL)


REFUSES = "raise SystemExit('========= Error: Device not supported.')"


@pytest.mark.parametrize(
    ("step", "outcome", "message"),
    [
        (python("step", "", packages=("torch", "absent")), "FAILED", "Python packages: absent."),
        (Step("step", ("absent",)), "FAILED", "It needs absent."),
        (Step("step", ("absent",), is_optional=True), "skipped", "It needs absent."),
        (python("step", REFUSES, is_optional=True), "skipped", "Device not supported"),
        (python("step", "raise SystemExit('a race')", is_optional=True), "FAILED", "a race"),
        (python("step", "print('x' * 10**6, 'end')"), "passed", "x\n[The middle is left out.]\nx"),
    ],
)
def test_says_what_is_missing(run, step, outcome, message):
    status, summary, text = run(Stage(60, (step,)))
    assert (status, summary) == (outcome == "FAILED", {"step": outcome})
    assert message in text


@pytest.mark.parametrize(("count", "expected"), [(1, {}), (2, {"sharded": "passed"})])
def test_sharded_models_need_two_gpus(run, monkeypatch, count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    assert run(on_two=Stage(60, (python("sharded", ""),)))[:2] == (0, expected)


def test_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a GPU"):
        check.main([])


def test_real_steps_fit_ten_minutes_and_name_real_files():
    assert sum(stage.seconds for stage in check.STAGES) <= 570
    stages = *check.STAGES, check.ON_TWO_GPUS
    words = {word for stage in stages for step in stage.steps for word in step.command}
    paths = {word for word in words if word.startswith(("tests", "bench", "setup"))}
    assert "tests/launch_variants.py" in paths
    assert {path for path in paths if not os.path.exists(ROOT / path)} == set()


def test_launch_variants_mix_no_devices():
    code = """
import launch_variants as variants, simulated_device
with simulated_device.posing_as("cuda") as device:
    raise SystemExit(variants.count_failures(variants.narrow_checks(2), device))"""
    result = run_python(code, ROOT, PYTHONPATH=str(ROOT / "tests"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout == "30 passed\n"


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([(4, 9), (64, 1.1)], "wins at every batch size up to 64 KiB"),
        ([(4, 9), (16, 2), (16, 0.9), (64, 3)], "up to 4 KiB, and first loses at 16 KiB"),
        ([(4, 0.5), (16, 2)], "^first loses at 4 KiB"),
        ([], "was not timed"),
    ],
)
def test_crossover_is_before_the_first_loss(ratios, expected):
    assert re.search(f"{expected}$", crossover.verdict(ratios))


def test_crossover_times_the_kernels_against_the_others(monkeypatch, capsys):
    def turn(call):  # A call that launches a kernel takes 1 ms, and any other 3 ms.
        before = _extension.launch_count
        call()
        return 1e-3 if _extension.launch_count > before else 3e-3

    monkeypatch.setattr(crossover, "turn", turn)
    monkeypatch.setattr(crossover, "T", 2)
    monkeypatch.setattr(_guard, "fault", lambda *_: "")
    with emulated(TINY):  # No kernel serves a width of 80 there.
        assert crossover.main("cpu", batches=[1], widths=[80, 16]) == 0
    output = capsys.readouterr().out
    assert "| scoring | 80 | 1 | no kernel |" in output
    assert "| lmn_training | 16 | 1 | 3.00 | 1.00 | 3.00 |  |" in output
    assert "| lstm_training | 16 | 1 | 4.00 | 1.00 | 3.00 | 3.00 |" in output
    assert "scoring: against its reference, the kernel wins at every batch size up to 5" in output
    monkeypatch.setattr(_guard, "fault", lambda *_: "it is wrong")
    with emulated(TINY):
        assert crossover.main("cpu", batches=[1], widths=[16]) == 3
