"""Progress bars for work that is usually quick."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

QUIET_SECONDS = 2.0
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
_Item = TypeVar("_Item")


def progress(work: str, items: Iterable[_Item], total: int | None = None) -> Iterable[_Item]:
    """The bar appears only once the work has taken a while."""
    return tqdm(items, work, total, delay=QUIET_SECONDS, bar_format=_LAYOUT)


def bar_of_shares(work: str) -> Any:
    """The same, for work that is counted from 0 to 1."""
    return tqdm(None, work, 1.0, delay=QUIET_SECONDS, bar_format=_LAYOUT)
