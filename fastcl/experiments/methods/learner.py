"""The models that an experiment trains, behind one interface."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastcl.data.samples import SampleSet
from fastcl.experiments.methods.image_network import ImageNetwork, start_newest
from fastcl.experiments.methods.optimizer import make_optimizer
from fastcl.experiments.recipe import COPY, IMAGES, Recipe
from fastcl.experiments.scenarios.copy_task import copy_hits, copy_loss
from fastcl.experiments.scenarios.stream import Batch, Stream
from fastcl.nn import GIM, AnalyticGate, ProgressiveRNN, TaskMask
from fastcl.strategies import Naive, Strategy

_READING_BATCH = 128  # for passes that train nothing


@dataclasses.dataclass(frozen=True)
class Setup:
    stream: Stream
    recipe: Recipe
    device: torch.device

    def placed(self, batch: Batch) -> Batch:
        return tuple(part.to(self.device) for part in batch)

    def read(self, samples: SampleSet, size: int = _READING_BATCH) -> Iterator[Batch]:
        return map(self.placed, samples.batches(size))

    def draw(self, index: int, generator: torch.Generator) -> Iterator[Batch]:
        """Endless training batches of one task."""
        train = self.stream.tasks[index].train
        return map(self.placed, train.shuffled_batches(self.recipe.batch_size, generator))

    def classes_of(self, index: int) -> Tensor:
        return torch.tensor(self.stream.tasks[index].classes, device=self.device)


class Learner(ABC):
    """Between tasks, `state_dict` holds all that the rest of the run depends on."""

    model: nn.Module
    takes_steps = True

    def __init__(self, setup: Setup) -> None:
        self.setup, self.recipe = setup, setup.recipe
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
    def hits(self, batch: Batch, task: int | None) -> Tensor:
        """Which answers are right, when told the task or not."""

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])

    def _descend(self, loss: Tensor) -> Tensor:
        self.model.zero_grad()
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()


class NetworkLearner(Learner):
    """One network, with one head over the classes of all tasks, under a strategy."""

    def __init__(
        self, setup: Setup, make: Callable[["NetworkLearner"], Strategy], cell: str = "lmn"
    ) -> None:
        super().__init__(setup)
        stream = setup.stream
        if stream.kind == IMAGES:
            self.model = ImageNetwork(stream, self.recipe)
        else:
            self.model = ProgressiveRNN(stream.input_shape[1], self.recipe.hidden_size, cell)
            self.model.add_task(len(stream.class_names))
            start_newest(self.model, self.recipe)
        self.model.to(setup.device)
        self._mask = TaskMask(task.classes for task in stream.tasks).to(setup.device)
        self.strategy = make(self)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        x, side, _ = batch
        if self.setup.stream.kind == COPY:
            return model(x, side, per_step=True)
        return self._mask(model(x, side), side) if self.recipe.task_incremental else model(x, side)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return _loss(self.setup, self.model, logits, batch)

    def start_task(self, index: int) -> None:
        self.optimizers = [make_optimizer(self.model, self.recipe)]

    def step(self, batch: Batch) -> Tensor:
        return self.strategy.step(batch, self.optimizers[0])

    def end_task(self, index: int) -> None:
        self.strategy.end_task(self.setup.read(self.setup.stream.tasks[index].train))

    def can_predict(self, index: int) -> bool:
        return True

    def hits(self, batch: Batch, task: int | None) -> Tensor:
        logits = self.forward(self.model, batch)
        if self.setup.stream.kind == COPY:
            return copy_hits(logits, batch)
        return (logits if task is None else self._mask(logits, task)).argmax(1) == batch[2]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "strategy": self.strategy.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.strategy.load_state_dict(state["strategy"])


class JointLearner(NetworkLearner):
    """The upper bound: keeps all data, and adds a batch of each earlier task to every step."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, lambda learner: Naive(learner.model))
        self._earlier: list[Iterator[Batch]] = []

    def start_task(self, index: int) -> None:
        super().start_task(index)
        self._earlier = [self.setup.draw(task, torch.default_generator) for task in range(index)]

    def step(self, batch: Batch) -> Tensor:
        batches = [batch, *map(next, self._earlier)]
        losses = [self.loss(self.forward(self.model, own), own) for own in batches]
        return self._descend(torch.stack(losses).mean())


class ProgressiveLearner(Learner):
    """A-LMN and A-LSTM. With no gate, the newest module answers unless told the task."""

    model: ProgressiveRNN

    def __init__(self, setup: Setup, cell: str) -> None:
        super().__init__(setup)
        self.model = ProgressiveRNN(setup.stream.input_shape[1], self.recipe.hidden_size, cell)
        self.model.to(setup.device)
        self._is_copy = setup.stream.kind == COPY

    def start_task(self, index: int) -> None:
        self._classes = self.setup.classes_of(index)
        self.model.add_task(len(self._classes))
        start_newest(self.model, self.recipe)
        self.optimizers = [make_optimizer(self.model, self.recipe)]

    def step(self, batch: Batch) -> Tensor:
        x, lengths, y = batch
        if not self._is_copy:
            y = _positions(y, self._classes)
        logits = self.model(x, lengths, per_step=self._is_copy)
        return self._descend(_loss(self.setup, self.model, logits, (x, lengths, y)))

    def end_task(self, index: int) -> None:
        """The next `add_task` freezes this module, and nothing else is kept."""

    def can_predict(self, index: int) -> bool:
        return index < self.model.task_count

    def hits(self, batch: Batch, task: int | None) -> Tensor:
        x, lengths, y = batch
        task = self.model.task_count - 1 if task is None else task
        logits = self.model(x, lengths, task, per_step=self._is_copy)
        if self._is_copy:
            return copy_hits(logits, batch)
        return self.setup.classes_of(task)[logits.argmax(1)] == y


class GimLearner(Learner):
    model: GIM

    def __init__(self, setup: Setup, cell: str) -> None:
        super().__init__(setup)
        recipe, features = self.recipe, setup.stream.input_shape[1]
        # The paper has 40 units for 4 features, and 200 for 128.
        gate_size = recipe.gate_size or min(max(2 * features, 40), 200)
        self.model = GIM(
            features,
            recipe.hidden_size,
            cell,
            recipe.gate,
            gate_size=gate_size if recipe.gate == "autoencoder" else None,
            gate_features=recipe.gate_features,
            orthogonality=recipe.orthogonality,
        ).to(setup.device)

    def start_task(self, index: int) -> None:
        recipe = self.recipe
        self.model.add_task(self.setup.stream.tasks[index].classes)
        start_newest(self.model.experts, recipe)
        for_gate = dataclasses.replace(
            recipe,
            optimizer="adam",
            learning_rate=recipe.gate_learning_rate,
            weight_decay=recipe.gate_weight_decay,
        )
        self.optimizers = [make_optimizer(self.model.experts, recipe)]
        if recipe.gate == "autoencoder":
            self.optimizers.append(make_optimizer(self.model.gate, for_gate))

    def step(self, batch: Batch) -> Tensor:
        x, lengths, y = batch
        return self._descend(self.model(x, y, lengths=lengths))

    def end_task(self, index: int) -> None:
        self.model.end_task(self.setup.read(self.setup.stream.tasks[index].train))

    def can_predict(self, index: int) -> bool:
        return index < self.model.task_count

    def hits(self, batch: Batch, task: int | None) -> Tensor:
        x, lengths, y = batch
        return self.model.predict(x, lengths, task) == y


class AnalyticLearner(Learner):
    """The analytic gate as a classifier by itself, with no experts."""

    model: AnalyticGate
    takes_steps = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = AnalyticGate(setup.stream.input_shape[1], features=self.recipe.gate_features)
        self.model.to(setup.device)

    def start_task(self, index: int) -> None:
        """It learns in `end_task` alone."""

    def step(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def end_task(self, index: int) -> None:
        classes, train = self.setup.classes_of(index), self.setup.stream.tasks[index].train
        batches = ((x, n, _positions(y, classes)) for x, n, y in self.setup.read(train))
        self.model.learn_task(batches, len(classes))

    def can_predict(self, index: int) -> bool:
        return index < len(self.model.class_counts)

    def hits(self, batch: Batch, task: int | None) -> Tensor:
        x, lengths, y = batch
        scores = self.model.scores(x, lengths).split(self.model.class_counts, 1)
        tasks = range(len(scores)) if task is None else [task]
        labels = torch.cat([self.setup.classes_of(index) for index in tasks])
        return labels[torch.cat([scores[index] for index in tasks], 1).argmax(1)] == y


def _positions(labels: Tensor, classes: Tensor) -> Tensor:
    return (labels[:, None] == classes).int().argmax(1)


def _loss(setup: Setup, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
    is_copy = setup.stream.kind == COPY
    loss = copy_loss(logits, batch) if is_copy else cross_entropy(logits, batch[2])
    if setup.recipe.orthogonality and isinstance(model, ProgressiveRNN):
        loss = loss + setup.recipe.orthogonality * model.orthogonality_penalty()
    return loss
