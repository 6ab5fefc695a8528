"""What the runner asks of a model in training, whatever its method."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.batches import leaves, map_leaves
from fastcl.data.samples import SampleSet
from fastcl.experiments.recipe import Recipe
from fastcl.experiments.scenarios.stream import Batch, Stream

NO_ANSWER = -1  # where the model has diverged
_READING_BATCH = 128  # for passes that train nothing


@dataclasses.dataclass(frozen=True)
class Setup:
    stream: Stream
    recipe: Recipe
    device: torch.device
    make_model: Callable[[], nn.Module] | None = None  # the user's own network

    def classes_of(self, index: int) -> Tensor:
        return torch.tensor(self.stream.tasks[index].classes, device=self.device)


class Learner(ABC):
    """Between tasks, `state_dict` holds all that the rest of the run depends on."""

    model: nn.Module
    takes_steps = True
    freezes_tasks = False  # If so, its answers for a known task never change once that has ended.

    def __init__(self, setup: Setup) -> None:
        self.setup, self.recipe, self.stream = setup, setup.recipe, setup.stream
        self.optimizers: list[torch.optim.Optimizer] = []

    @abstractmethod
    def start_task(self, index: int) -> None: ...

    @abstractmethod
    def step(self, batch: Batch) -> Tensor:
        """Trains on one batch, and returns its loss."""

    @abstractmethod
    def end_task(self, index: int) -> None: ...

    @abstractmethod
    def can_predict(self, index: int) -> bool:
        """Whether the model has outputs for this task yet."""

    @abstractmethod
    def answers(self, batch: Batch, task: int | None) -> Tensor:
        """The label of each sample, or `NO_ANSWER`, when told the task or not."""

    def hits(self, batch: Batch, task: int | None) -> Tensor:
        """Which answers are right. A learner for outputs at every step has its own."""
        return self.answers(batch, task) == batch[-1]

    def test_answers(self, index: int) -> Iterable[tuple[Tensor, Tensor]]:
        """With the true labels, on one task's test data and with no task id. Only between tasks."""
        batches = self.read(self.stream.tasks[index].test)
        return ((self.answers(batch, None), batch[-1]) for batch in batches)

    def embeddings(self) -> Tensor | None:
        """What `figures` needs to know of the model as each task left it."""
        return None

    def figures(self, embeddings: list[Tensor]) -> dict[str, Any]:
        """The fields of a `Run` that only this kind of learner has."""
        return {}

    def memory_bytes(self) -> int:
        """Of whatever it keeps from task to task, beside the model."""
        return 0

    def save_model(self, path: Path) -> None:  # noqa: B027
        """Writes a file for `fastcl predict`, if it has such a model."""

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])

    def prepared(self, batch: Batch) -> Batch:
        """As the model reads it."""
        return map_leaves(lambda v: v.to(self.setup.device) if isinstance(v, Tensor) else v, batch)

    def read(self, samples: SampleSet) -> Iterable[Batch]:
        return _Loader(lambda: map(self.prepared, samples.bounded_batches(_READING_BATCH)))

    def draw(self, index: int, generator: torch.Generator) -> Iterator[Batch]:
        """Endless training batches of one task."""
        train = self.stream.tasks[index].train
        size = self.recipe.batch_size_for(self.stream.lengths[index])
        return map(self.prepared, train.shuffled_batches(size, generator))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train()


@dataclasses.dataclass(frozen=True)
class _Loader:
    """Can be read any number of times, as a `DataLoader` can."""

    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()


def likeliest(scores: Tensor, classes: Tensor | None = None) -> Tensor:
    """The label of each row's best column. By default the columns are the labels."""
    best, columns = scores.max(1)
    return (columns if classes is None else classes[columns]).masked_fill(best.isnan(), NO_ANSWER)


def positions_among(classes: Tensor, labels: Tensor) -> Tensor:
    return (labels[:, None] == classes).int().argmax(1)


def share_of(hits: Iterable[Tensor]) -> float:
    every = torch.cat(list(hits))
    return int(every.sum()) / len(every)


def bytes_in(state: Any) -> int:
    return sum(leaf.nbytes for _, leaf in leaves(state) if isinstance(leaf, Tensor))
