import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from gestures import CLASSIFIERS, LEVELS, gestures, taught
from helpers import run_python, small_gate
from torch import nn
from torch.export import Dim

import fastcl
from fastcl.estimators import FeatureClassifier, SequenceClassifier, load
from fastcl.nn import GIM, LMN, LSTM

WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, fastcl=None, onnx=None)
from pathlib import Path
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
answers = [session.run(["probabilities", "novelty"], dict(numpy.load(f"{n}.npz"))) for n in "ab"]
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
print(json.dumps([classes, [numpy.c_[p, n].tolist() for p, n in answers]]))
"""


def assert_agrees(classifier, batches, feed):
    classifier.export_onnx("model.onnx")
    for name, X in zip("ab", batches, strict=True):
        np.savez(name, **feed(X))
    result = run_python(WITHOUT_TORCH)
    assert result.returncode == 0, result.stderr
    classes, answers = json.loads(result.stdout)
    assert classes == classifier.classes_.tolist()
    for X, answer in zip(batches, answers, strict=True):
        expected = np.c_[classifier.predict_proba(X), classifier.novelty(X)]
        np.testing.assert_allclose(answer, expected, atol=1e-3, rtol=0)


def padded(X):
    lengths = np.array([len(x) for x in X])
    x = np.stack([np.pad(x, ((0, 30 - len(x)), (0, 0)), constant_values=np.nan) for x in X])
    return {"x": x[:, : lengths.max()].astype(np.float32), "lengths": lengths}


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("forgotten", [[], ["=1+1", "007"]])
def test_sequences_agree_without_torch(name, forgotten):
    classifier, (X, _) = (
        taught(CLASSIFIERS[name]).forget(forgotten),
        gestures(LEVELS, 3, 7, (1, 22)),
    )
    blends = [(x + X[index - 1].mean(0)) / 2 for index, x in enumerate(X)]  # These leave doubt.
    assert_agrees(classifier, [X + blends, [X[0][:1]]], padded)


@pytest.mark.parametrize(
    "file",
    ["classifier-1/analytic", "format-1/analytic", "model-2/analytic", "classifier-3/analytic"],
)
@pytest.mark.parametrize("has_learned", [False, True])
def test_stored_models_agree_too(file, has_learned):
    X = [np.random.default_rng(T).normal(size=(T, 2)) for T in (1, 3, 4)]
    classifier = load(Path(__file__).parents[1] / f"stored/{file}.pt")
    if has_learned:
        classifier.set_params(steps=classifier.method.startswith("gim") * 5 or None)
        classifier.partial_fit([x + 1 for x in X], [*"aez"])
    assert_agrees(classifier, [X, X[:1]], padded)


def test_quiet_signals_among_loud_ones_agree():
    random, y = np.random.default_rng(0), np.arange(120) % 4
    sizes = 10.0 ** random.choice([-4, -4, -4, 1], (120, 1, 1))
    waves = 2 + np.sin((1 + 0.1 * y[:, None, None]) * np.arange(30)[:, None])
    X = [*(sizes * (waves + random.normal(size=waves.shape))).astype(np.float32)]
    assert_agrees(SequenceClassifier(random_state=0).fit(X[:80], y[:80]), [X[80:], X[:1]], padded)


@pytest.mark.parametrize("offset", [1e3, 1e8])
def test_an_offset_too_large_for_float32_makes_the_input_float64(offset):
    X, y = gestures(LEVELS, lengths=(70, 71))
    X, kind = np.array(X) + offset, np.float32 if offset < 1e4 else np.float64
    classifier = CLASSIFIERS["analytic"]().partial_fit(X[:40], y[:40], classes=["declared"])
    batches = X[40:].astype(kind), X[:1, :9].astype(kind)
    assert_agrees(classifier, batches, lambda x: {"x": x, "lengths": np.full(len(x), x.shape[1])})


def test_torchs_default_type_changes_nothing():
    classifier, (X, _) = taught(CLASSIFIERS["gim-lmn, analytic gate"]), gestures(LEVELS, 2)
    torch.set_default_dtype(torch.float64)
    try:
        assert_agrees(classifier, [X, X[:1]], padded)
    finally:
        torch.set_default_dtype(torch.float32)


def test_named_channels_keep_the_users_order():
    X, y = gestures(LEVELS)
    classifier = CLASSIFIERS["analytic"]().fit([pd.DataFrame(x, columns=[*"zxy"]) for x in X], y)
    assert_agrees(classifier, [X, X[:2]], padded)


def test_a_diverged_expert_abstains_there_too():
    classifier, (X, _) = taught(CLASSIFIERS["gim-lmn, analytic gate"]), gestures(LEVELS, 2)
    classifier._learned.model.gim.experts.cells[1].w_mm.data *= 1e9
    assert_agrees(classifier, [X, X[:1]], padded)


def test_vectors_agree_without_torch():
    x = np.random.default_rng(0).normal(size=(90, 5)).astype(np.float32)
    classifier = FeatureClassifier(features=200).fit(x[:60], x[:60].argmax(1) * 10)
    assert_agrees(classifier, [x, x[:1]], lambda x: {"x": x})


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_any_units_and_a_dead_channel_agree(factor):
    X, y = gestures(LEVELS)
    X = [(x * [factor, factor, 0]).astype(np.float32) for x in X]
    assert_agrees(CLASSIFIERS["analytic"]().fit(X[:40], y[:40]), [X[40:], X[:1]], padded)


def test_long_sequences_agree():
    X = np.random.default_rng(0).normal(size=(16, 9000, 1)).cumsum(1).astype(np.float32)
    classifier = SequenceClassifier(features=600, random_state=0).fit(X[:12], np.arange(12) % 3)
    assert_agrees(classifier, [X[12:], X[:1]], lambda x: {"x": x, "lengths": np.full(len(x), 9000)})


@pytest.mark.parametrize("name", [*CLASSIFIERS, "vectors"])
def test_a_graph_for_float32_has_no_float64(name):
    """Some runtimes, such as those for WebGPU, leave that type out."""
    if name == "vectors":
        FeatureClassifier(features=16).fit(np.eye(4), [0, 1, 0, 1]).export_onnx("model.onnx")
    else:
        taught(CLASSIFIERS[name]).export_onnx("model.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load("model.onnx")).graph
    kinds = {value.type.tensor_type.elem_type for value in graph.value_info}
    assert onnx.TensorProto.DOUBLE not in kinds | {value.data_type for value in graph.initializer}


def small_gim(cell, gate):
    gim = GIM(3, 4, cell, **small_gate(gate, 9))
    for classes in ([0, 1], [1, 2]):
        gim.add_task(classes)
        gim.end_task([(torch.randn(8, 5, 3), torch.tensor(4 * classes))])
    return gim


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.first, self.inner, self.call = nn.Linear(2, 3), inner, call

    def forward(self, x, lengths):
        return self.call(self.inner, self.first(x), lengths)


def all_of(gim, x, lengths):
    answers = gim.predict(x, lengths), gim.predict_proba(x, lengths), gim.novelty(x, lengths)
    return gim(x, 0 * lengths + 1, lengths), *answers


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: LMN(3, 4), LMN.__call__),
        (lambda: LSTM(3, 4), LSTM.__call__),
        (lambda: small_gim("lmn", "autoencoder"), all_of),
        (lambda: small_gim("lstm", "analytic"), all_of),
    ],
)
def test_modules_pass_torch_export_inside_a_users_model(make, call):
    model, free = Around(make(), call), Dim.DYNAMIC
    example = torch.randn(4, 5, 2), torch.tensor([5, 2, 3, 1])
    program = torch.export.export(model, example, dynamic_shapes=({0: free, 1: free}, {0: free}))
    other = torch.randn(3, 9, 2), torch.tensor([9, 2, 3])
    torch.testing.assert_close(program.module()(*other), model(*other))


@pytest.mark.parametrize("name", ["native", "torch"])
@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: LMN(3, 4), lambda lmn, *inputs: lmn(*inputs)[0].square().sum()),
        (lambda: LSTM(3, 4), lambda lstm, *inputs: lstm(*inputs)[1].square().sum()),
        (lambda: small_gim("lmn", "autoencoder"), lambda gim, x, n: gim(x, 0 * n + 1, n)),
    ],
    ids=["lmn", "lstm", "gim"],
)
def test_an_exported_program_has_the_models_gradients(make, call, name):
    model, example = Around(make(), call), (torch.randn(4, 5, 2), torch.tensor([5, 2, 3, 1]))
    with fastcl.backend(name):
        exported = torch.export.export(model, example).module()
    learning = [key for key, value in model.named_parameters() if value.requires_grad]
    actual, expected = (
        torch.autograd.grad(own(*example), [own.get_parameter(key) for key in learning])
        for own in (exported, model)
    )
    torch.testing.assert_close(actual, expected)
