import runpy
import sys
from pathlib import Path

import data_files
import numpy as np

from fastcl.data import read_npz

SCRIPT = str(Path(__file__).parents[1] / "scripts/regenerate_strokes.py")


def test_strokes_of_two_lines_and_a_speck():
    image = np.zeros((28, 28), np.uint8)
    image[3, 4:8] = image[10:13, 20] = image[25, 25] = 255
    rows = runpy.run_path(SCRIPT)["strokes"](image, np.random.default_rng(0)).tolist()
    first, lift = [[5, 4, 0, 0], *3 * [[1, 0, 0, 0]]], [[0, 0, 1, 0]]
    assert rows == [*first, *lift, [13, 7, 0, 0], *2 * [[0, 1, 0, 0]], [0, 0, 1, 1]]


def test_regenerated_file_can_be_read(tmp_path, monkeypatch):
    folder, out = data_files.write_mnist(tmp_path), tmp_path / "regenerated.npz"
    monkeypatch.setattr(sys, "argv", ["", str(folder), str(out)])
    runpy.run_path(SCRIPT, run_name="__main__")
    data = read_npz(out)
    assert (len(data.train), len(data.test), int(data.test.frames[:, 3].sum())) == (200, 50, 50)
