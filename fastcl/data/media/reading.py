"""Makes a command's samples of texts, photos and sounds.

They are `Recordings` like any others, so that they are held out and recognised by the same rules.
A frame of a sound is a step of its waveform. A text or a photo is one frame, which has its digest.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastcl._progress import progress
from fastcl.data._files import reading
from fastcl.data._text import read_text
from fastcl.data.folders import Entry
from fastcl.data.kinds import is_readable, refusal_of
from fastcl.data.media import sounds
from fastcl.data.notes import Note
from fastcl.data.recordings import Recordings, TableOptions
from fastcl.data.samples import DataError


def read_media(
    entries: Sequence[Entry], options: TableOptions, needs_labels: bool
) -> dict[Path, Recordings]:
    read = {"text": _of_texts, "images": _of_photo, "sound": _of_sound}[str(options.medium)]
    parts = {}
    for path, folder, *_ in progress("Reading files", entries):
        with reading(path):
            path.stat()
            if not is_readable(path, options.medium):
                raise DataError(refusal_of(path, options.medium))
        of_file = dataclasses.replace(options, default_label=folder or options.default_label)
        parts[path] = read(path, of_file, needs_labels)
        if needs_labels and None in parts[path].labels:
            raise DataError(
                f"{path}: has no label; put it in a folder for its class, or name that with --class"
            )
    return parts


def _of_photo(path: Path, options: TableOptions, needs_labels: bool) -> Recordings:
    """It is decoded only when the encoder takes it."""
    with reading(path), open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return _of_items([path], [digest], [options.default_label])


def _of_texts(path: Path, options: TableOptions, needs_labels: bool) -> Recordings:
    from fastcl.data.media.text_cells import has_header  # Arrow is slow to import.

    with reading(path):
        text = read_text(path, options.encoding) if path.suffix.lower() == ".txt" else None
        if text is None or "names" in options.required or has_header(text, options):
            data = _of_table(path, options, needs_labels)
        else:
            data = _of_strings([text.strip()], [options.default_label])
    return _without_empty(data) if needs_labels else data


def _of_table(path: Path, options: TableOptions, needs_labels: bool) -> Recordings:
    from fastcl.data.media.text_tables import read_text_table

    table = read_text_table(path, options, needs_labels and not options.default_label)
    missing = options.default_label or ("" if needs_labels else None)
    labels = [label or missing for label in table.labels or len(table.texts) * [""]]
    return dataclasses.replace(
        _of_strings(table.texts, labels),
        keys=table.keys,
        groups=table.groups,
        remarks=tuple(table.notes),
        columns=table.columns,
    )


def _of_strings(texts: list[str], labels: list[str | None]) -> Recordings:
    """Copies of one text count as one recording, so that they are held out together."""
    digests = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
    data = _of_items(texts, digests, labels)
    return dataclasses.replace(
        data, recordings=np.unique(data.frames, return_inverse=True)[1].ravel()
    )


def _without_empty(data: Recordings) -> Recordings:
    has_text = np.array([bool(text.strip()) for text in data.items or ()])
    has_label = np.array([label != "" for label in data.labels])
    lacking = {
        "{:,} texts are empty, and were left out.": ~has_text,
        "{:,} texts have no label, and were left out.": has_text & ~has_label,
    }
    notes = [Note(text, (int(rows.sum()),)) for text, rows in lacking.items() if rows.any()]
    kept = data.take(np.flatnonzero(has_text & has_label))
    return dataclasses.replace(kept, remarks=(*data.remarks, *notes))


def _of_items(items: list[Any], digests: list[bytes], labels: list[str | None]) -> Recordings:
    # A float64 holds six bytes exactly.
    frames = np.array([[int.from_bytes(digest[:6])] for digest in digests], np.float64)
    starts = np.arange(len(items))
    return Recordings(frames, starts, np.ones_like(starts), labels, items=items)


def _of_sound(path: Path, options: TableOptions, needs_labels: bool) -> Recordings:
    rate = options.rate or sounds.RATE
    (waveform, file_rate), step = sounds.read_sound(path, rate), sounds.step_of(rate)
    frames = waveform[: len(waveform) // step * step].reshape(-1, step)
    notes = []
    if file_rate < rate and needs_labels:
        text = f"{{:,}} sounds have a rate below the model's {rate:,} Hz, and lack its top bands."
        notes.append(Note(text, (1,)))

    window = hop = len(frames)
    if options.window:
        window, hop = sounds.steps_of(options.window, options.hop or options.window, rate)
    if window > len(frames):
        notes.append(Note("{:,} sounds are shorter than a window, and were taken whole.", (1,)))
        window = len(frames)
    starts = np.arange(0, len(frames) - window + 1, hop)
    return Recordings(
        frames,
        starts,
        np.full(len(starts), window),
        len(starts) * [options.default_label],
        keys={"time": (starts * step / rate).round(3).tolist()} if options.window else {},
        remarks=tuple(notes),
        recordings=np.zeros_like(starts),
        is_cut=np.full(len(starts), bool(options.window)),
    )
