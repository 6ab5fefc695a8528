"""Progress bars for work that is usually quick."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

QUIET_SECONDS = 2.0
_Item = TypeVar("_Item")


def progress(work: str, items: Iterable[_Item], total: int | None = None) -> Iterable[_Item]:
    """The bar appears only once the work has taken a while."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(items, work, total, delay=QUIET_SECONDS, bar_format=layout)
