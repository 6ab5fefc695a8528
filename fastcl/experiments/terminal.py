"""The progress bar."""

import contextlib
from collections.abc import Iterator

from fastcl.experiments.runner import OnStep


@contextlib.contextmanager
def progress_bar(label: str, task_count: int, is_shown: bool) -> Iterator[OnStep]:
    yield lambda index, share: None
