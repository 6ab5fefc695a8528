"""Threads, saves to one path, and labels from NumPy and pandas."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gestures import LEVELS, SMALL, gestures
from torch.utils.serialization import config

from fastcl.estimators import load

FIRST = gestures(["wave", "007"])


def at_once(jobs):
    start = threading.Barrier(len(jobs))

    def run(job):
        start.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return [*pool.map(run, jobs)]


def test_threads_that_learn_and_predict_at_once_give_one_fit():
    classifier, lots = SMALL().fit(*FIRST), [gestures([label], 300, 1) for label in LEVELS]
    expected = SMALL().fit(*FIRST)
    for lot in lots:
        expected.partial_fit(*lot)
    learning = [lambda lot=lot: classifier.partial_fit(*lot) for lot in lots]
    predicting = 3 * [lambda: min(classifier.score(*FIRST) for _ in range(10))]
    assert at_once(learning + predicting)[-3:] == [1, 1, 1]
    np.testing.assert_allclose(classifier.novelty(FIRST[0]), expected.novelty(FIRST[0]), atol=1e-4)


def test_a_seed_holds_while_other_threads_draw():
    def fit():
        return SMALL().fit(*FIRST).novelty(FIRST[0])

    results = at_once([*4 * [fit], lambda: [torch.rand(1) for _ in range(5000)]])
    np.testing.assert_allclose(results[:4], 4 * [fit()], atol=1e-5)


def test_saves_to_one_path_leave_one_whole_file():
    models = [SMALL(features=features).fit(*FIRST) for features in (100, 300)]
    for _ in range(5):
        at_once([lambda model=model: model.save("model.pt") for model in models])
        assert (load("model.pt").score(*FIRST), os.listdir()) == (1, ["model.pt"])


def test_a_save_keeps_the_mode_and_the_link():
    Path("real.pt").touch(0o600)
    Path("link.pt").symlink_to("real.pt")
    SMALL().fit(*FIRST).save("link.pt")
    assert Path("link.pt").is_symlink()
    assert (stat.S_IMODE(os.stat("real.pt").st_mode), load("real.pt").score(*FIRST)) == (0o600, 1)


@pytest.mark.parametrize("setting", [{"save.compute_crc32": False}, {"load.mmap": True}], ids=str)
def test_torchs_own_settings_do_not_damage_a_file(setting):
    with config.patch(setting):
        SMALL().fit(*FIRST).save("model.pt")
        assert load("model.pt").score(*FIRST) == 1


def test_numpy_text_in_a_series_can_be_loaded_and_a_missing_label_is_refused():
    X, y = FIRST
    SMALL().fit(X, pd.Series([*y], dtype=object)).save("model.pt")
    assert load("model.pt").score(X, y) == 1
    with pytest.raises(ValueError, match="NaN"):
        SMALL().fit(X, [*y[1:], np.nan])


def test_numbered_columns_go_by_name_and_a_panel_by_its_instances():
    frames = [pd.DataFrame(x, columns=[101, 102, 103]) for x in FIRST[0]]
    classifier = SMALL().fit(frames, FIRST[1])
    for X in [frame[[103, 101, 102]] for frame in frames], pd.concat(dict(enumerate(frames))):
        np.testing.assert_allclose(classifier.novelty(X), classifier.novelty(frames))
