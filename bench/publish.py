"""Writes the table and the chart of the page on performance, from files of `--benchmark-json`.

python bench/publish.py FILE...
"""

import json
import re
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from table import as_markdown, three_digits

PAGE = Path(__file__).parents[1] / "docs/background/performance.md"
START, END = "<!-- bench/publish.py writes from here -->", "<!-- to here -->"


def draw(rows, path):
    """One bar per case, against its fastest rival."""
    rivals = [
        row
        for row in rows
        if not re.search("limit|peak|float32|plain step|capacity", row["baseline"])
    ]
    closest = {}
    for row in rivals:
        key = row["work"], row["shape"]
        closest[key] = min(closest.get(key, row), row, key=lambda own: own["ratio"])
    ratios = [row["ratio"] for row in closest.values()]

    figure = Figure(figsize=(9, 0.8 + 0.27 * len(closest)), layout="constrained")
    axes = figure.subplots()
    names = [": ".join(key) for key in closest]
    colours = ["#2a6fb0" if ratio >= 1 else "#c0392b" for ratio in ratios]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    labels = [f"{three_digits(row['ratio'])}x {row['baseline']}" for row in closest.values()]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="The fastest rival's time over fastcl's")
    axes.set_xlim(min(0.9, min(ratios) / 3 if min(ratios) < 1 else 1), 6 * max(ratios))
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastcl"}):
        figure.savefig(path, metadata={"Date": None})


def read(path):
    report = json.loads(Path(path).read_text())
    rows = [own["extra_info"] for own in report["benchmarks"] if "ratio" in own["extra_info"]]
    return {"conditions": report["machine_info"]["conditions"], "rows": rows}


def main(paths):
    runs = [read(path) for path in paths]
    rows = [row for run in runs for row in run["rows"]]
    draw(rows, PAGE.with_suffix(".svg"))
    conditions = [runs[0]["conditions"] + "."]
    conditions += [
        f"Beside Avalanche, both sides have torch {run['conditions'].split()[-1]}."
        for run in runs[1:]
    ]
    table = as_markdown(rows, has_targets=False)
    parts = [" ".join(conditions), "![Speed-ups](performance.svg)", table]
    section = "\n\n".join([START, *parts, END])
    PAGE.write_text(re.sub(f"{START}.*{END}", lambda _: section, PAGE.read_text(), flags=re.S))


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
