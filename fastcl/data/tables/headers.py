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
    if layout.header is not None:
        is_nameless = layout.is_numbered and all(name.isdecimal() for name in layout.header)
        if not fitting or (_is_whole(layout, options) and not is_nameless):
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


def _is_whole(layout: Layout, options: TableOptions) -> bool:
    """Text that is narrower than the rows is a title or a torn header, unless it has all channels."""
    names = {name.casefold() for name in layout.header or ()}
    has_channels = bool(options.channels) and names >= {*map(str.casefold, options.channels or ())}
    return has_channels or len(layout.headings[0]) >= _filled_width(layout)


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
