"""A compact classifier's sums as the `model_state` of its C code has them, and the way back."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastcl.analytic import gram
from fastcl.analytic.compact.model import CompactModel
from fastcl.analytic.features.base import Array, ranges_of
from fastcl.analytic.moments import Moments
from fastcl.analytic.sums import Sums
from fastcl.estimators.export.device import Device, factor_sizes, words_of_state

_FORMAT = 1  # of a state. It is a part of the fingerprint.
_LIGHTEST = 1e-20  # A class that has decayed further keeps its mean all the same.
# What float32 may have done to the scatter: beside the penalty of 1, and as a share of itself.
_ROUNDING, _RELATIVE_ROUNDING = 0.01, 1e-4


class DeviceSums(NamedTuple):
    """The fields of a `model_sums`."""

    exported: Array
    samples: Array
    added: Array
    totals: Array
    rests: Array
    factor: Array


def fingerprint_of(model: CompactModel, labels: list[object]) -> int:
    """It tells one export from another, whatever their names, windows and spare classes."""
    digest = hashlib.sha256(repr((_FORMAT, labels, model.labels, model.weights)).encode())
    for tensor in [*model.features.state().values(), *model.digests()]:
        digest.update(tensor.numpy().tobytes())
    return int.from_bytes(digest.digest()[:4])


def sums_of(device: Device) -> DeviceSums:
    model, places = device.model, device.places
    weights, samples = np.zeros(device.classes, np.float32), np.zeros(device.classes, np.int32)
    weights[places] = np.maximum(model.weights, _LIGHTEST)
    samples[places] = [moments.samples for moments in model.sums[0].classes]
    totals = np.zeros((device.classes, model.features.width))
    totals[places] = model.means().numpy() * weights[places, None]
    rounded = totals.astype(np.float32)
    blocks = (model.factor[span, span] for span in _spans_of(model))
    factor = torch.cat([*map(gram.of_matrix, blocks)]).numpy()
    return DeviceSums(weights, samples, 0 * samples, rounded, totals - rounded, factor)


def model_of(content: bytes, exported: CompactModel, labels: list[object]) -> CompactModel:
    """What the `exported` model has become. Its labels are the device's numbers."""
    sums = _parsed(content, exported, labels)
    weights = sums.exported.astype(np.float64) + sums.added
    known = np.flatnonzero(weights > 0)
    samples = (sums.samples + sums.added).clip(1)[known].tolist()

    features = exported.features
    totals = sums.totals[known].astype(np.float64) + sums.rests[known]
    means = torch.from_numpy(totals / weights[known, None]) / features.scale + features.origin
    factors = torch.tensor(sums.factor).double().split(factor_sizes(exported))
    parts = []
    for span, factor, before in zip(_spans_of(exported), factors, exported.sums, strict=True):
        scatter, rounding = _scatter_of(gram.lower_matrix(factor), features.scale[span].double())
        # A device pools its classes' scatter, so each gets its share of the diagonal.
        squares = scatter.diagonal() / weights[known].sum()
        classes = tuple(
            Moments(weight, count, mean[span].clone(), weight * squares, is_pooled=True)
            for weight, count, mean in zip(weights[known].tolist(), samples, means, strict=True)
        )
        pool = gram.of_matrix(scatter)
        parts.append(Sums(classes, pool, before.forgotten, rounding, before.any_size))
    return CompactModel(features, tuple(known.tolist()), tuple(parts))


def _parsed(content: bytes, exported: CompactModel, labels: list[object]) -> DeviceSums:
    fixed = 4 + 4 * sum(words_of_state(exported, 0))
    for_each_class = 4 + 4 * sum(words_of_state(exported, 1)) - fixed
    C, rest = divmod(len(content) - fixed, for_each_class)
    if rest or len(labels) > C:
        raise ValueError(
            f"{len(content):,} bytes are no state of this model; send all of a model_state, and "
            "nothing else"
        )
    checksum = fingerprint_of(exported, labels)
    for byte in content[4:]:  # FNV-1a
        checksum = (checksum ^ byte) * 16777619 & 0xFFFFFFFF
    if checksum != int.from_bytes(content[:4], "little"):
        raise ValueError(
            "the state has a wrong checksum: it is torn, or this classifier is not the very one "
            "that was exported"
        )
    F = exported.features.width
    layout = [
        ("exported", "<f4", (C,)),
        ("samples", "<i4", (C,)),
        ("added", "<i4", (C,)),
        ("totals", "<f4", (C, F)),
        ("rests", "<f4", (C, F)),
        ("factor", "<f4", (sum(factor_sizes(exported)),)),
    ]
    return DeviceSums(*np.frombuffer(content, layout, count=1, offset=4)[0])


def _scatter_of(factor: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """In the columns' own units, with its rounding. That must not leave it negative anywhere."""
    values, vectors = torch.linalg.eigh(factor @ factor.T)
    scatter = vectors * (values - 1).relu() @ vectors.T
    rounding = _ROUNDING + _RELATIVE_ROUNDING * scatter.diagonal()
    return scatter / scale / scale[:, None], rounding / scale**2


def _spans_of(model: CompactModel) -> list[slice]:
    return [slice(span.start, span.stop) for span in ranges_of(*(s.width for s in model.sums))]
