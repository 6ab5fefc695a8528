"""The progress bar of one run."""

import contextlib
from collections.abc import Iterator

from fastcl.experiments.running.job import OnStep


@contextlib.contextmanager
def progress_bar(label: str, task_count: int, is_shown: bool) -> Iterator[OnStep]:
    if not is_shown:
        yield lambda index, share: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
        bar = progress.add_task(label, total=task_count)
        yield lambda index, share: progress.update(
            bar, completed=index + share, description=f"{label}, task {index + 1} of {task_count}"
        )
