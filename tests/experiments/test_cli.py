import importlib.util
import json

import numpy as np
import pytest
from helpers import run_python

import fastcl
from fastcl.cli import main
from fastcl.experiments.methods import METHODS
from fastcl.experiments.scenarios import SCENARIOS

pytestmark = pytest.mark.usefixtures("no_report")


def results_in(folder):
    (path,) = folder.rglob("results.json")
    return json.loads(path.read_text())


def test_gim_and_gem_on_the_users_file(own_file, tmp_path, capsys):
    methods = ["naive", "gim-lstm", "gem", "gim-lmn"]
    with fastcl.backend("native"):
        assert main(["run", own_file, "--quick", "--method", ",".join(methods)]) == 0
    results, table = results_in(tmp_path), capsys.readouterr().out
    assert results["format"] == 1
    assert results["settings"]["tasks"] == [["ant", "bee"], ["cat", "dog"]]
    assert [run["method"] for run in results["runs"]] == methods

    naive, *others = results["runs"]
    assert naive["final_accuracy"] < 0.8
    assert naive["routing_accuracy"] is None
    for run in others:
        assert run["backend"] == "native"
        assert run["final_accuracy"] == pytest.approx(np.mean(run["accuracy_matrix"][-1]))
        assert run["final_accuracy"] > 0.9
        assert (run["accuracy_matrix"][0][1] is None) == run["method"].startswith("gim")
        (line,) = (line for line in table.splitlines() if run["method"] in line)
        assert f"{100 * run['final_accuracy']:.1f}" in line


def test_regularisers_run_and_joint_is_the_upper_bound(own_file, tmp_path):
    methods = "agem,ewc,online-ewc,si,lwf,embedding,replay,naive,joint"
    assert main(["run", own_file, "--quick", "--method", methods]) == 0
    runs = {run["method"]: run for run in results_in(tmp_path)["runs"]}
    assert list(runs) == methods.split(",")
    assert runs["joint"]["final_accuracy"] == runs["replay"]["final_accuracy"] == 1
    assert runs["naive"]["metrics"]["forgetting"] > 0.4


def test_digits_with_seeds_repeats_exactly(tmp_path):
    for out in ("a", "b"):
        assert main(f"run digits --steps 20 --method naive --seeds 3,1 --out {out}".split()) == 0
    first, again = (results_in(tmp_path / out)["runs"] for out in "ab")
    assert [run["seed"] for run in first] == [3, 1]
    assert np.shape(first[0]["accuracy_matrix"]) == (5, 5)
    assert first[0]["accuracy_matrix"] == again[0]["accuracy_matrix"] != first[1]["accuracy_matrix"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.npz"], "missing.npz: no such file"),
        (["digitz"], "not one of digits"),
        (["text.npz"], "text.npz: not an .npz archive"),
        (["earlier"], "earlier: holds no table of numbers"),
        (["own.npz", "--tasks", "9"], "own.npz: cannot split 4 classes into 9 tasks"),
        (["own.npz", "--out", "earlier"], "holds earlier results"),
        (["own.npz", "--out", "earlier", "--resume"], "is not a results file"),
        (["own.npz", "--resume"], "no folder under runs/ has these settings"),
        (["own.npz", "--device", "cuda:99"], "the device 'cuda:99' cannot be used"),
        (["own.npz", "--preset", "paper"], "preset must be one of default, quick"),
        (["own.npz", "--batch-size", "0"], "batch_size must be a whole number above 0"),
        (["own.npz", "--learning-rate", "nan"], "learning_rate must be a number above 0"),
        (["own.npz", "--activation", "kaf"], "activation does not apply"),
        (["own.npz", "--suffix", "3"], "suffix applies to stroke-sequences alone"),
        (["own.npz", "--steps", "3", "--epochs", "1"], "steps or epochs, not both"),
        (["own.npz", "--steps", "3", "--sweep", "steps=1,2"], "both set and swept"),
        (["own.npz", "--sweep", "sampling=best"], "sampling must be one of"),
        (["copy", "--method", "gem"], "takes the methods a-lmn, a-lstm, lmn, lstm"),
        (["split-cifar10"], "put cifar-10-binary.tar.gz in"),
        (["permuted-mnist", "--data", "earlier"], "t10k-labels-idx1-ubyte.gz in earlier"),
        (["own.npz", "--out", "text.npz"], "--out must be a folder"),
    ],
)
def test_bad_input_gets_one_line(own_file, tmp_path, capsys, arguments, cause):
    (tmp_path / "text.npz").write_text("1,2,3")
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/results.json").write_text("[1]")
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert results_in(tmp_path) == [1]


@pytest.mark.parametrize(
    "flag",
    ["--method=gem,magic", "--seeds=1,x", "--tasks=two", "--sweep=size=1", "--sweep=tasks=x"],
)
def test_bad_flag_gets_one_line(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "digits", flag])
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.split("=")[0] in line


def test_run_without_the_extra_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["run", "digits"]) == 1
    assert "pip install '.[experiments]'" in capsys.readouterr().err


def test_list_names_every_scenario_and_method(capsys):
    assert main(["list"]) == 0
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert first_words > {*SCENARIOS, *METHODS}


INFO = (
    "import sys; extra = 'rich sklearn matplotlib pooch google google_crc32c'.split();"
    "sys.modules.update(dict.fromkeys(extra));"
    "from fastcl.cli import main; sys.exit(main(['info']))"
)


def test_info_needs_no_extra_and_follows_the_environment():
    result = run_python(INFO, FASTCL_CPU="generic", FASTCL_BACKEND="torch")
    assert result.returncode == 0
    assert "generic (set by FASTCL_CPU)" in result.stdout
    assert "torch (set by FASTCL_BACKEND): pure PyTorch" in result.stdout


@pytest.mark.parametrize("variable", ["FASTCL_CPU", "FASTCL_BACKEND"])
def test_bad_variable_gets_one_line(variable):
    result = run_python(INFO, **{variable: "fast"})
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"{variable} must be one of" in line
