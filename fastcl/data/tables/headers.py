"""The names of a table's columns: its own, or else those that were given or recorded."""

from collections.abc import Sequence

from fastcl.data.notes import Note
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError
from fastcl.data.tables.columns import role_names
from fastcl.data.tables.layout import Layout


def layout_of(head: list[str], options: TableOptions) -> Layout:
    channels = [name.casefold() for name in options.channels or () if not name.isdecimal()]
    return Layout(head, {*role_names(options).values(), *channels})


def header_of(layout: Layout, options: TableOptions) -> tuple[list[str] | None, list[Note]]:
    """None if it has no names of either kind. The notes include the layout's."""
    notes = [*map(Note, layout.notes)]
    fitting = _fitting(options.names or options.channels or (), layout, options)
    if layout.header is not None and (not fitting or _is_telling(layout, options)):
        if "names" in options.required and layout.header != [*(options.names or ())]:
            notes.append(Note("It has a header of its own, so --names was not used."))
        return layout.header or [""], notes
    if fitting:
        return fitting, [*notes, Note(f"The columns were taken to be {', '.join(fitting)}.")]
    if options.names:
        raise DataError(
            f"has {_filled_width(layout)} columns and no header, and the names are "
            f"{', '.join(options.names)}; give its own with --names"
        )
    return None, notes


def numbered_header(layout: Layout) -> list[str]:
    return [f"column {place + 1}" for place in range(_filled_width(layout))]


def _is_telling(layout: Layout, options: TableOptions) -> bool:
    """Whether its header beats names that fit. Narrow text is a title, or a header's torn end."""
    names = {name.casefold() for name in layout.header or ()}
    if options.channels and names >= {name.casefold() for name in options.channels}:
        return True
    is_only_numbers = layout.is_numbered and all(map(str.isdecimal, names))
    return len(layout.headings[0]) >= _filled_width(layout) and not is_only_numbers


def _filled_width(layout: Layout) -> int:
    """Some loggers end each row in a delimiter."""
    rows = [row for row in layout.sample if len(row) == layout.width]
    return max(place + 1 for row in rows for place, cell in enumerate(row) if cell)


def _fitting(names: Sequence[str], layout: Layout, options: TableOptions) -> list[str] | None:
    """New data may lack the label."""
    label = role_names(options)["label"]
    for candidate in names, [name for name in names if name.casefold() != label]:
        if _filled_width(layout) <= len(candidate) <= layout.width:
            return [*candidate]
    return None
