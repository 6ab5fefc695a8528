"""The page of `fastcl evaluate`. Every value is escaped, and nothing is loaded from elsewhere."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

_MOST_MISTAKES, _LONGEST_TEXT, _THUMBNAIL = 24, 400, (240, 240)


def evaluation_page(title: str, best: Any, trials: Sequence[Any], compact: Sequence[Any]) -> str:
    source = Path(__file__).with_name("evaluation.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["count"] = "{:,}".format
    template = environment.from_string(source)
    mistakes = [*_surest_mistakes(best)] if best.medium else []
    return template.render(
        title=title, best=best, result=best.result, trials=trials, surest=mistakes, compact=compact
    )


def _surest_mistakes(trial: Any) -> Iterator[dict[str, Any]]:
    result, data = trial.result, trial.data
    for entry in result.mistakes[:_MOST_MISTAKES]:
        row = result.samples[entry]
        item = data.items[data.starts[row]] if data.items else None
        keys = {name: values[row] for name, values in data.keys.items() if name != "text"}
        place = (
            str(at) if name == "file" else f"{name} {at}"
            for name, at in keys.items()
            if at is not None
        )
        yield {
            "truth": result.truth[entry],
            "given": result.predicted[entry],
            "probability": result.probabilities[entry],
            "place": ", ".join(place),
            "text": _shortened(item) if isinstance(item, str) else None,
            "photo": _thumbnail(item) if isinstance(item, Path) else None,
        }


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}\u2026"


def _thumbnail(path: Path) -> str:
    from fastcl.data.media.photos import read_photo

    photo, content = read_photo(path, path), io.BytesIO()
    photo.thumbnail(_THUMBNAIL)
    photo.save(content, "JPEG", comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
