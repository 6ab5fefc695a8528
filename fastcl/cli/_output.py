"""Where a command writes."""

import sys
from pathlib import Path


def make_room_for(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise FileExistsError(f"{path} exists already; choose another --out")
    paths[0].parent.mkdir(parents=True, exist_ok=True)


def write_out(text: str) -> None:
    """To standard output, in UTF-8 like a file, and whole: an unbuffered stream may take a part."""
    if not hasattr(sys.stdout, "buffer"):
        sys.stdout.write(text)
        return
    sys.stdout.flush()
    rest = memoryview(text.encode(errors="backslashreplace"))
    while rest:
        rest = rest[sys.stdout.buffer.write(rest) :]
    sys.stdout.flush()
