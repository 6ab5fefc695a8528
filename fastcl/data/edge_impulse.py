"""Edge Impulse's exports: a JSON file for each recording, and a listing of their labels."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastcl._errors import one_line
from fastcl.data._files import reading
from fastcl.data._labels import Array, label_text
from fastcl.data._text import read_text
from fastcl.data.samples import DataError, NoTable

LISTING = "info.labels"


class Span(NamedTuple):
    first: int
    last: int
    label: str


class Item(NamedTuple):
    category: str
    label: str | None
    spans: tuple[Span, ...]


class Sample(NamedTuple):
    sensors: list[str]
    values: Array  # [rows, sensors], with NaN for null
    seconds: float  # from row to row


class Listing:
    """Looks a file up in the `info.labels` of its folder, or else of the folder above."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[Path, Item]] = {}

    def of(self, file: Path) -> Item | None:
        for folder in file.parents[:2]:
            if folder not in self._by_folder:
                self._by_folder[folder] = _items_in(folder)
            if item := self._by_folder[folder].get(file):
                return item
        return None


def read_sample(path: Path) -> Sample:
    content = _json_in(path)
    if not (isinstance(content, dict) and isinstance(content.get("payload"), dict)):
        raise NoTable("is JSON, but no recording of Edge Impulse, which is the JSON that is read")
    try:
        payload = content["payload"]
        sensors = [str(sensor["name"]) for sensor in payload["sensors"]]
        values = np.array(payload["values"], np.float64)
        seconds = float(payload["interval_ms"]) / 1000
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"is a damaged recording of Edge Impulse ({one_line(error)})") from None
    if not values.size:
        raise NoTable("has no rows of data")
    values = values[:, None] if values.ndim == 1 else values  # One sensor's may be a flat list.
    if values.shape[1:] != (len(sensors),) or len({*map(str.casefold, sensors)}) < len(sensors):
        raise DataError(f"must have a value in each row for each of {len(sensors)} unlike sensors")
    if np.isinf(values).any() or not 1e-12 < seconds < 1e12:
        raise DataError("has an infinite value, or an interval_ms that is no time")
    return Sample(sensors, values, seconds)


def label_in_name(path: Path) -> str | None:
    """With no listing, Edge Impulse takes `wave.1.json` for a wave."""
    label, dot, _ = path.stem.partition(".")
    return label_text(label) if dot and label else None


def _items_in(folder: Path) -> dict[Path, Item]:
    path = folder / LISTING
    if not path.is_file():
        return {}
    with reading(path):
        content = _json_in(path)
        try:
            return {folder / file["path"]: _item_of(file) for file in content["files"]}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"is a damaged listing of labels ({one_line(error)})") from None


def _item_of(file: dict[str, Any]) -> Item:
    label = file["label"]
    spans = tuple(
        Span(int(span["startIndex"]), int(span["endIndex"]), label_text(str(span["label"])))
        for span in label.get("labels", ())
    )
    name = label_text(str(label["label"])) if label["type"] == "label" else None
    return Item(str(file.get("category")), name, spans)


def _json_in(path: Path) -> Any:
    text = read_text(path)
    if not text.strip():
        raise NoTable("is empty")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"is not JSON, or is cut short ({one_line(error)})") from None
