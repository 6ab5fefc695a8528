"""A limit on novelty that a command sets rests on new samples, cut as the model will meet them."""

import shutil
from pathlib import Path

import pytest
from commands import run

from examples import make_recordings
from fastcl.estimators import load

COMMANDS = {
    "learn m.pt": "m.pt",
    "export m.pt shipped --c --columns 32": "shipped/extras/model.pt",
}


@pytest.fixture(autouse=True)
def _model_with_more_samples_than_its_sums_can_tell_apart(_in_a_scratch_folder, capsys):
    make_recordings.main(Path())
    run(capsys, "learn m.pt recordings --window 100 --hop 4")


@pytest.mark.parametrize(("command", "result"), COMMANDS.items())
def test_learned_files_have_no_say_in_it(command, result, capsys):
    limiting = f"{command} --false-refusals 0.05 --test"
    assert "has learned the test data" in run(capsys, f"{limiting} recordings", 1).err

    assert "left out" not in run(capsys, f"{limiting} check").err
    expected = load(result).max_novelty
    shutil.copytree("recordings", "check", dirs_exist_ok=True)
    assert "left out of the limit" in run(capsys, f"{limiting} check").err
    assert load(result).max_novelty == pytest.approx(expected)


def test_an_export_is_not_tested_on_other_windows_than_its_own(capsys):
    export = "export m.pt shipped --c --columns 32 --test check --false-refusals 0.05"
    assert "windows of 100, not 30" in run(capsys, f"{export} --window 30", 1).err
