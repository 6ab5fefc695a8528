"""The constants of a compact classifier, as the declarations that `c/arithmetic.c` reads."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcl.analytic.compact import model as formulas
from fastcl.analytic.compact.features import CompactSequences, CompactVectors
from fastcl.analytic.compact.filters import Filters
from fastcl.analytic.features import standardize
from fastcl.analytic.features.vectors import NEGLIGIBLE
from fastcl.analytic.novelty import FARTHEST
from fastcl.estimators import stream
from fastcl.estimators.export.c_state import fingerprint_of, sums_of
from fastcl.estimators.export.device import Device

Column = tuple[float, float, int, str, int]  # the fields of a `column`, after its origin and scale


def constants_of(device: Device) -> str:
    features, order = device.model.features, device.channel_order
    if isinstance(features, CompactSequences):
        candidates, tables = _columns_of_sequences(features), _tables_of_sequences(features)
    else:
        assert isinstance(features, CompactVectors)
        candidates, tables = _columns_of_vectors(features), _tables_of_vectors(features)
    every = [*candidates]
    scalings = zip(features.origin.tolist(), features.scale.tolist(), strict=True)
    columns = [(*pair, *every[pick]) for pair, pick in zip(scalings, features.picks, strict=True)]

    labels, channels = [*map(_string, device.labels)], [*map(_string, device.channel_names)]
    declarations = [
        "\n".join(f"#define {name} {_literal(value)}" for name, value in _numbers(device).items()),
        _declared("const char *const model_class_names[MODEL_NAMED_CLASSES]", labels),
        _declared("const char *const model_channel_names[MODEL_CHANNELS]", channels),
        _declared("static const uint16_t ORDER[MODEL_CHANNELS]", order),
        _declared("static const uint16_t WIDTHS[BLOCKS]", [s.width for s in device.model.sums]),
        _declared("static const column COLUMNS[MODEL_COLUMNS]", columns),
        *tables,
        _declared("static const model_readout EXPORTED_READOUT", _readout(device)),
        _declared("static const model_sums EXPORTED_SUMS", sums_of(device)),
    ]
    return "\n\n".join(declarations)


def _numbers(device: Device) -> dict[str, Any]:
    model = device.model
    stays, news = stream.rates_of(device.steps, device.hop, stream.SMOOTHING)
    of_formulas = "LIFT SHARPNESS BY_SEPARATION BY_FULLNESS REACH IMAGINED LEAST_SQUARE"
    of_standardizing = "SMALLEST ROUNDING SMOOTHEST LEAST_SWING"
    return {
        "FINGERPRINT": f"{fingerprint_of(model, device.labels):#010x}u",
        "MAX_NOVELTY": 1.0 if device.max_novelty is None else min(float(device.max_novelty), 1.0),
        "BLOCKS": len(model.sums),
        "UNIT": float(model.features.unit),
        "FORGOTTEN_FREEDOM": float(model.sums[0].forgotten[1]),
        **{name: getattr(formulas, name) for name in of_formulas.split()},
        **{name: getattr(standardize, name) for name in of_standardizing.split()},
        "NEGLIGIBLE": NEGLIGIBLE,
        "FARTHEST": FARTHEST,
        "STAYS": stays,
        "NEWS": news,
        "DOUBT_PER_NOVELTY": stream.DOUBT_PER_NOVELTY,
    }


def _columns_of_sequences(features: CompactSequences) -> Iterator[Column]:
    yield from _ramps(features.slopes, "SLOPE", 0)
    yield from _ramps(features.patterns, "PATTERN", len(features.slopes.caps))
    yield from _waves(features.outline.heights, "OUTLINE")
    yield from _waves(features.levels.heights, "LEVEL")
    log_length = standardize.SIZES.stop * features.channels
    yield from _plain([*range(features.plain_width), log_length])


def _columns_of_vectors(features: CompactVectors) -> Iterator[Column]:
    yield from _waves(torch.ones(features.waves.directions.shape[1]), "DIRECTION")
    yield from _waves(features.waves.heights, "NUMBERS")
    yield from _plain([*range(features.waves.plain_width)])


def _ramps(filters: Filters, kind: str, first: int) -> Iterator[Column]:
    fields = filters.slopes, filters.offsets, first + filters.sources, filters.by_position.long()
    for slope, offset, source, variant in zip(*(field.tolist() for field in fields), strict=True):
        yield slope, offset, source, kind, variant


def _waves(heights: Tensor, kind: str) -> Iterator[Column]:
    for is_sine in 0, 1:
        for source, height in enumerate(heights.tolist()):
            yield height, 0.0, source, kind, is_sine


def _plain(places: list[int]) -> Iterator[Column]:
    return ((0.0, 0.0, place, "PLAIN", 0) for place in places)


def _tables_of_sequences(features: CompactSequences) -> list[str]:
    filters: list[Any] = []
    for part in features.slopes, features.patterns:
        fields = part.mixes.T, part.taps.T, part.dilations, part.windows, len(filters) + part.caps
        filters += zip(*(field.tolist() for field in fields), strict=True)
    outline, levels = features.outline.directions, features.levels
    return [
        f"#define TERMS {len(outline)}",
        _declared("static const uint8_t LAGS[]", standardize.LAGS),
        _declared("static const filter FILTERS[]", filters),
        _table("OUTLINE_WAVES", _halves(outline.flatten(0, 1))),
        _table("LEVEL_WAVES", *map(_halves, (levels.directions, levels.runs, levels.mixes))),
    ]


def _tables_of_vectors(features: CompactVectors) -> list[str]:
    waves = features.waves
    return [
        _table("DIRECTION_WAVES", _halves(waves.directions)),
        _table("NUMBER_WAVES", waves.picks, _halves(waves.of_logs), _halves(waves.of_signs)),
    ]


def _halves(weights: Tensor) -> Tensor:
    return weights.half().view(torch.int16).long() % 2**16


def _table(name: str, *parts: Tensor) -> str:
    """With a row for each wave."""
    rows = torch.cat(parts).T
    return _declared(f"static const uint16_t {name}[][{rows.shape[1]}]", rows)


def _readout(device: Device) -> list[Tensor]:
    """The fields of a `model_readout`."""
    model, scale = device.model, device.model.features.scale
    readout, means = model.predictor().readout, model.means()

    def by_place(values: Tensor) -> Tensor:
        every = values.new_zeros(device.classes, *values.shape[1:])
        every[device.places] = values
        return every

    return [
        means.mean(0),
        readout.reach * scale,
        model.variances().rsqrt(),
        by_place(readout.weight / scale),
        by_place(means - means.mean(0)),
        by_place(readout.bias + readout.priors),
        by_place(model.sums[0].sizes()),
    ]


def _declared(declaration: str, values: Any) -> str:
    """Each row, or each field of a struct, starts a line."""
    texts = [f"{_literal(value)}," for value in _listed(values)]
    if texts[0].startswith('"'):
        return "\n    ".join([f"{declaration} = {{", *texts]) + "\n};"
    rows = texts if texts[0].startswith("{") else [" ".join(texts)]
    lines = (
        textwrap.fill(row, 100, initial_indent=4 * " ", subsequent_indent=5 * " ") for row in rows
    )
    return "\n".join([f"{declaration} = {{", *lines, "};"])


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _literal(value: Any) -> str:
    if isinstance(value := _listed(value), list | tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if not isinstance(value, float):
        return str(value)
    if not abs(value) <= np.finfo(np.float32).max:
        raise ValueError(f"the model has a constant of {value:g}, which float32 cannot hold")
    # A compiler warns of a number that is too small to have all of its digits.
    return f"{np.float32(value if abs(value) > 1e-37 else 0)!s}f"


def _string(label: object) -> str:
    """In octal, but for letters and digits. So no name can end the string, or be a trigraph."""
    content = str(label).encode(errors="backslashreplace")
    is_plain = {byte: chr(byte).isalnum() or chr(byte) in " -_." for byte in range(128)}
    return '"' + "".join(chr(b) if is_plain.get(b) else f"\\{b:03o}" for b in content) + '"'
