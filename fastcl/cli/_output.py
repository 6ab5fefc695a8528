"""Where a command may write."""

from pathlib import Path


def make_room_for(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise FileExistsError(f"{path} exists already; choose another --out")
    paths[0].parent.mkdir(parents=True, exist_ok=True)
