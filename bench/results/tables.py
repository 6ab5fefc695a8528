"""A table is a list of rows. Each cell is a text, or is worked out from the runs of some trials."""

import dataclasses
import re
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Trial:
    """One thing to measure, once for each seed."""

    name: str
    # From the data's folder, a seed and a checkpoint's path, to its figures by name.
    measure: Callable = dataclasses.field(compare=False)
    # What the name leaves unsaid. Runs that were made with other values do not count.
    settings: dict = dataclasses.field(default_factory=dict, compare=False)
    needs_every_seed: bool = dataclasses.field(default=False, compare=False)  # however slow it is


@dataclasses.dataclass(frozen=True)
class Cell:
    trials: list[Trial]
    # Gets the figures of each trial, as arrays whose first axis is the seed.
    text: Callable[..., str]


def spread(shares):
    """In percent: the mean over seeds, and their standard deviation if there are several."""
    values = 100 * shares
    parts = [values.mean(), values.std(ddof=1)] if len(values) > 1 else values
    return " ± ".join(f"{part:.1f}" for part in parts)


def percent(trial, figure, task=None, paper=None):
    """One figure, or its entry for one task. The paper's follows in brackets."""

    def text(runs):
        ours = spread(runs[figure] if task is None else runs[figure][:, task])
        return ours if paper is None else f"{ours} ({paper})"

    return Cell([trial], text)


def megabytes(trial):
    return Cell([trial], lambda runs: f"{runs['megabytes'].mean():.2f}")


def best_on_validation(values, runs):
    """Of a setting's values and the runs of each, the pair that is best on validation data."""
    return max(zip(values, runs, strict=True), key=lambda pair: pair[1]["validation"].mean())


def trials_in(table):
    cells = (cell for row in table for cell in row if isinstance(cell, Cell))
    return list(dict.fromkeys(trial for cell in cells for trial in cell.trials))


def as_markdown(table, figures_of):
    def text(cell):
        if not isinstance(cell, Cell):
            return cell
        figures = [*map(figures_of, cell.trials)]
        return "not run" if None in figures else cell.text(*figures)

    head, *body = (f"| {' | '.join(map(text, row))} |" for row in table)
    return "\n".join([head, "|" + "---|" * len(table[0]), *body])


def rewritten(page, name, markdown):
    """The page, with `markdown` in place of the table that follows the comment with its name."""
    mark = f"<!-- table: {name} -->\n\n"
    page, count = re.subn(rf"{re.escape(mark)}(\|.*\n)+", lambda _: f"{mark}{markdown}\n", page)
    if count != 1:
        raise ValueError(f"the page needs one table under {mark.strip()}, and has {count}")
    return page
