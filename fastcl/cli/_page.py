"""The page of `fastcl evaluate`. Every value is escaped, and nothing is loaded from elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2


def evaluation_page(title: str, best: Any, trials: Sequence[Any]) -> str:
    source = Path(__file__).with_name("evaluation.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["count"] = "{:,}".format
    template = environment.from_string(source)
    return template.render(title=title, best=best, result=best.result, trials=trials)
