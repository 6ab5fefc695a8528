"""`fastcl predict MODEL -`."""

import io
import sys
from collections import deque
from typing import Any

from fastcl._checks import SettingError
from fastcl.cli._output import write_out
from fastcl.cli._reading import note, table_options
from fastcl.data import DataError
from fastcl.data._files import reading
from fastcl.data.live import read_live
from fastcl.data.spreadsheets import as_csv


def predict_live(
    classifier: Any, flags: dict[str, Any], with_novelty: bool, **smoothing: Any
) -> None:
    """Writes each window's answer as soon as its last row has come."""
    options = table_options(classifier, [], flags)
    if not (options.window and hasattr(classifier, "stream")):
        raise SettingError(
            "standard input needs a model of sequences, and --window unless it has one"
        )
    stream = classifier.stream(options.window, options.hop or options.window, **smoothing)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=options.encoding or "utf-8-sig", errors="strict")
    pieces = read_live(iter(sys.stdin), options, lambda: stream.missing, note)
    times, index = deque[str](maxlen=options.window), 0
    while True:
        with reading("standard input"):
            try:
                piece = next(pieces, None)
            except UnicodeError:
                raise DataError("is in another code page; name it with --encoding") from None
            if piece is None and not index:
                raise DataError(f"ended before a window of {options.window} rows was whole")
            if piece and (width := piece.frames.shape[1]) != classifier.n_features_in_:
                raise DataError(
                    f"has {width} features, and the model reads {classifier.n_features_in_}"
                )
        if piece is None:
            return
        if piece.is_new:
            stream.reset()
        times.extend(piece.times or ())
        for answer in stream.push(piece.frames.T if classifier.channels_first else piece.frames):
            row = {"index": index, "start": answer.start, **({"time": times[0]} if times else {})}
            is_known = answer.label is not None
            row["label"] = str(answer.label) if is_known else None
            row["probability"] = round(answer.probability, 4) if is_known else None
            row |= {"novelty": float(f"{answer.novelty:.5g}")} if with_novelty else {}
            write_out(as_csv([[*row], [*row.values()]][index > 0 :]))
            index += 1
