"""Says whether the files of a new model hold texts, photos, sounds or numbers."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastcl.data._text import read_text
from fastcl.data.folders import files_in
from fastcl.data.kinds import NAMES_OF_MEDIA, is_readable
from fastcl.data.recordings import TableOptions
from fastcl.data.samples import DataError

_SAMPLED_FILES, _SAMPLED_CHARACTERS = 9, 2**14


def medium_of(paths: Sequence[Path], options: TableOptions) -> str | None:
    """That of most files, or None for numbers. Files that lie beside class folders do not count."""
    if options.text:
        return "text"
    files = [file for path in paths for file in _files_of(path)]
    counts = Counter(
        medium
        for file in files
        for medium in (None, "images", "sound")
        if is_readable(file, medium)
    )
    (medium, most), (other, fewer), *_ = [*counts.most_common(), (None, 0), (None, 0)]
    if most and most == fewer:
        raise DataError(
            f"{paths[0]}: has as many {NAMES_OF_MEDIA[medium]} as {NAMES_OF_MEDIA[other]}; choose "
            "with --method, which is analytic for numbers, or text, images or sound"
        )
    if medium or options.window or options.channels or options.format or options.join:
        return medium
    files = [file for file in files if is_readable(file, None)]
    some = files[:: 1 + len(files) // _SAMPLED_FILES]
    return "text" if 2 * sum(_has_texts(file, options) for file in some) > len(some) else None


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = files_in(path)
    return [file for file in files if file.parent != path] or files


def _has_texts(path: Path, options: TableOptions) -> bool:
    from fastcl.data.media.text_cells import has_header
    from fastcl.data.media.text_tables import TextsAndNumbers, holds_texts

    if not is_readable(path, "text"):
        return False
    try:
        if path.suffix.lower() == ".txt":
            text = read_text(path, options.encoding)[:_SAMPLED_CHARACTERS]
            if not (options.names or has_header(text, options)):
                return _is_prose(text)
        return holds_texts(path, options)
    except TextsAndNumbers as error:
        raise DataError(f"{path}: {error}") from None
    except (DataError, OSError):  # The reader of numbers knows more layouts, and names the fault.
        return False


def _is_prose(text: str) -> bool:
    """A log may be mostly words too, but it has a number on each line below its header."""
    rows = [line for line in text.splitlines()[1:] if line.strip()]
    is_log = len(rows) > 1 and all(any(map(str.isdigit, row)) for row in rows[:-1])
    return not is_log and sum(map(str.isalpha, text)) > 2 * sum(map(str.isdigit, text))
