"""One ONNX graph, from the user's input to the probabilities and the novelty."""

import json

import torch

from fastcl._onnx.graph import DOUBLE, FLOAT, INT64, Graph, Port, Steps, model_of, serialised
from fastcl._stored import graphs as stored
from fastcl.analytic.features.cepstrum import Cepstrum
from fastcl.analytic.predictor import Predictor
from fastcl.estimators.export import onnx_analytic, onnx_gim, onnx_sound
from fastcl.estimators.export.description import Description
from fastcl.estimators.export.front_ends import Network
from fastcl.estimators.gim.model import LARGEST_INPUT, GimModel


def as_onnx(description: Description) -> bytes:
    g, front_end = Graph(is_exact=description.needs_float64), description.front_end
    inputs, x, steps = _inputs(g, description)
    probabilities, novelty = _answers(g, steps, x, description)

    # A label that is only declared reads a zero, after the others.
    places = torch.full((len(description.metadata["classes"]),), len(description.columns))
    places[description.columns] = torch.arange(len(description.columns))
    g.Gather(g.Pad(probabilities, [0, 0, 0, 1]), places, axis=1, outputs=["probabilities"])
    g.Identity(novelty, outputs=["novelty"])
    outputs: list[Port] = [("probabilities", FLOAT, ["B", len(places)]), ("novelty", FLOAT, ["B"])]
    model, metadata = model_of(g.finished(inputs, outputs)), {**description.metadata}
    if isinstance(front_end, Network):
        from fastcl.estimators.export.onnx_encoder import behind

        model, metadata = behind(front_end, model), {**metadata, **front_end.facts}
    return serialised(model, {name: json.dumps(value) for name, value in metadata.items()})


def _inputs(g: Graph, description: Description) -> tuple[list[Port], str, Steps | None]:
    """With the value that the features read, and its masks if it is a sequence."""
    kind, channels = DOUBLE if description.needs_float64 else FLOAT, description.channels
    lengths: Port = "lengths", INT64, ["B"]
    if isinstance(description.front_end, Cepstrum):
        x, steps = onnx_sound.coefficients(g, "samples", "lengths", description.front_end)
        return [("samples", FLOAT, ["B", "T"]), lengths], x, steps
    if description.channel_order is None:
        return [("x", kind, ["B", channels])], "x", None
    x = g.Gather("x", description.channel_order, axis=2)
    return [("x", kind, ["B", "T", channels]), lengths], x, Steps(g, "x", "lengths")


def _answers(g: Graph, steps: Steps | None, x: str, description: Description) -> tuple[str, str]:
    model, answers = description.model, description.stored
    if isinstance(model, Predictor):
        features = onnx_analytic.features(g, steps, x, model.features)
        logits, novelty = onnx_analytic.answers(g, features, model)
        return g.Softmax(logits, axis=1), novelty

    if isinstance(model, GimModel):
        assert steps is not None
        scaling = model.scaling
        scaled = g.standard_scores(x, scaling.centre, scaling.spread)
        scaled = g.Asinh(scaled) if scaling.compress else scaled
        scaled = steps.cleaned(g.Clip(scaled, -LARGEST_INPUT, LARGEST_INPUT))
        results = onnx_gim.answers(g, steps, scaled, model.gim, model.hidden)
    else:
        assert answers is not None
        scaled = stored.scaled(g, steps, x, model)
        results = stored.ridge(g, stored.features(g, steps, x, model), answers.ridge)
    if steps and answers and answers.strangeness:
        return stored.strangeness(g, steps, scaled, *results, answers.strangeness)
    return results
