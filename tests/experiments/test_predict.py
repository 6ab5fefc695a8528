import csv
import io
from pathlib import Path

import data_files
import numpy as np
import pytest
import torch
from helpers import small_gate

from fastcl.cli import main
from fastcl.data import read_npz
from fastcl.experiments import load_model, run_experiment

LABELS = ["-1", "007", "=A1", "bee"]
AS_WRITTEN = ["-1", "007", "'=A1", "bee"]


@pytest.fixture(scope="module", params=["autoencoder", "analytic"])
def folder(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("model")
    path = data_files.write_own_npz(folder / "own.npz", LABELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastcl.experiments.report.render_page", lambda _: "")
        results = run_experiment(path, steps=100, **small_gate(request.param, 100), out=folder)
    assert results.runs[0].final_accuracy == 1
    return folder


def column(text, name):
    return [row[name] for row in csv.DictReader(io.StringIO(text))]


def test_labelled_file(folder, capsys):
    assert main(["predict", str(folder), str(folder / "own.npz")]) == 0
    out, err = capsys.readouterr()
    assert (column(out, "label"), column(out, "task")) == (10 * AS_WRITTEN, 10 * list("0011"))
    assert "100.0% of 40" in err


def test_new_files_without_labels_use_the_saved_scaling(folder, capsys):
    # One class alone: scaled by its own statistics, it would look like any other.
    np.savez("new.npz", X=np.tile([1e6 + 2e4, 1e6 + 9e4], (3, 4, 1)))
    Path("new.ts").write_text(
        "@classLabel false\n@data\n" + 3 * "1020000,1020000:1090000,1090000\n"
    )
    for name in ("new.npz", "new.ts"):
        assert (
            main(["predict", str(folder / "model-gim-lmn-seed0.pt"), name, "--out", f"{name}.csv"])
            == 0
        )
        assert column(Path(f"{name}.csv").read_text(), "label") == 3 * ["bee"]
    assert capsys.readouterr() == ("", "")


def test_in_python(folder):
    x, lengths, _ = read_npz(folder / "own.npz").test.batch(torch.arange(4))
    assert load_model(folder).predict(x, lengths) == LABELS


def newer(path):
    torch.save(torch.load(path) | {"format": 4}, "model.pt")


def flipped(path):
    content = bytearray(path.read_bytes())
    content[content.find(torch.load(path)["state"]["experts.cells.0.w_mh"].numpy().tobytes())] ^= 1
    Path("model.pt").write_bytes(content)


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (
            lambda path: Path("model.pt").write_bytes(path.read_bytes()),
            "has 3 channels, and the model reads 2",
        ),
        (lambda path: Path("model.pt").write_bytes(path.read_bytes()[:-99]), "a damaged one"),
        (flipped, "a damaged one"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), "model.pt"), "is not a model of fastcl"),
        (
            lambda path: torch.save(torch.load(path) | {"state": {}}, "model.pt"),
            "is a damaged model",
        ),
        (newer, "has format 4, and this fastcl reads up to 3"),
        (lambda path: None, "model.pt: no such file"),
    ],
)
def test_bad_input_gets_one_line(folder, capsys, make_model, cause):
    make_model(folder / "model-gim-lmn-seed0.pt")
    np.savez("wide.npz", x=np.zeros((2, 2, 3)))
    assert main(["predict", "model.pt", "wide.npz"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
