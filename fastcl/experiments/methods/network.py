"""One network, with one head over the classes of all tasks, under a strategy."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fastcl._devices import in_float64
from fastcl._model.batches import Samples, map_leaves
from fastcl._model.bound import BoundModel
from fastcl._model.layer_inputs import embed
from fastcl._model.parameters import dtype_of
from fastcl._model.wrappers import unwrapped
from fastcl.data import collate_sequences
from fastcl.data.samples import SampleSet
from fastcl.estimators.gim.linear_memory import learning_memories, start_memory
from fastcl.estimators.gim.optimizer import make_optimizer, minimise
from fastcl.experiments.methods.image_network import ImageNetwork
from fastcl.experiments.methods.learner import Learner, Setup, bytes_in, likeliest
from fastcl.experiments.recipe import COPY, IMAGES, SEQUENCES, SettingError
from fastcl.experiments.scenarios.stream import Batch
from fastcl.nn import LMN, ProgressiveRNN, TaskMask
from fastcl.strategies import Naive, Strategy

_DRIFT_SAMPLES = 100


class NetworkLearner(Learner):
    def __init__(
        self, setup: Setup, make: Callable[["NetworkLearner"], Strategy], cell: str = "lmn"
    ) -> None:
        super().__init__(setup)
        self._is_recurrent = setup.make_model is None and self.stream.kind in (SEQUENCES, COPY)
        self.model = (setup.make_model() if setup.make_model else self._network(cell)).to(
            setup.device
        )
        self._dtype, self._takes_x_alone = dtype_of(self.model), self._needs_x_alone()
        self._mask = TaskMask(task.classes for task in self.stream.tasks).to(setup.device)

        self.strategy = make(self)
        if not isinstance(self.strategy, Strategy):
            raise SettingError(f"a method must give a Strategy, got {type(self.strategy).__name__}")
        if unwrapped(self.strategy.model) is not unwrapped(self.model):
            raise SettingError("a method must build a new strategy on the model that it is given")
        # Under the default loss, GEM and EWC have faster paths.
        loss = self.loss if self._is_recurrent else None
        is_padded = self.stream.kind == SEQUENCES and not self._takes_x_alone
        self.strategy.bound_model.fill_in(
            self.forward, loss, collate_sequences if is_padded else None
        )

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = self.unmasked(model, batch)
        return self._mask(logits, batch[-2]) if self.recipe.task_incremental else logits

    def unmasked(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = batch[:-2] if self.recipe.task_incremental else batch[:-1]
        return model(*inputs, per_step=True) if self.stream.objective.per_step else model(*inputs)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        loss, stack = self.stream.objective.loss(logits, batch), self.model
        if self.recipe.orthogonality and self._is_recurrent:
            loss = loss + self.recipe.orthogonality * stack.orthogonality_penalty()  # type: ignore[operator]
        return loss

    def prepared(self, batch: Batch) -> Batch:
        def cast(leaf: Any) -> Any:
            is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
            return leaf.to(self._dtype) if is_float else leaf

        return map_leaves(cast, super().prepared(batch[::2] if self._takes_x_alone else batch))

    def start_task(self, index: int) -> None:
        self.optimizers = [make_optimizer(self.model, self.recipe, self.stream.lengths[index])]
        # Checkpoints hold a strategy's anchors and teacher in plain weights, and the user's own
        # network may have plain LMNs. So here the weights themselves are kept in bounds.
        if self.recipe.stable_memory:
            plain = [cell for cell in learning_memories(self.model) if not cell.stable_memory]
            self.optimizers[0].register_step_post_hook(lambda *_: _limit_gains(plain))

    def step(self, batch: Batch) -> Tensor:
        return self.strategy.step(batch, self.optimizers[0])

    def end_task(self, index: int) -> None:
        self.strategy.end_task(self.read(self.stream.tasks[index].train))

    def can_predict(self, index: int) -> bool:
        return True

    def answers(self, batch: Batch, task: int | None) -> Tensor:
        logits = self.forward(self.model, batch)
        return likeliest(logits if task is None else self._mask(logits, task))

    def hits(self, batch: Batch, task: int | None) -> Tensor:
        if hits_by_step := self.stream.objective.hits_by_step:
            return hits_by_step(self.forward(self.model, batch), batch)
        return super().hits(batch, task)

    def embeddings(self) -> Tensor | None:
        """The directions of the last layer's input, for a few samples of the first task."""
        if self.stream.objective.per_step:
            return None
        (batch,) = map(self.prepared, self._drift_samples().batches(_DRIFT_SAMPLES))
        with self.evaluating():
            try:
                inputs = embed(BoundModel(self.model, self.forward), None, Samples.of(batch))
            except ValueError:  # The user's model has no such layer, and so gets no such chart.
                inputs = None
        return None if inputs is None else normalize(inputs.flatten(1)).cpu()

    def figures(self, embeddings: list[Tensor]) -> dict[str, Any]:
        """The embeddings after each task, on the two principal axes of them all."""
        if not embeddings:
            return {}
        stacked = torch.cat(embeddings).double().nan_to_num()
        left, sizes, _ = torch.linalg.svd(stacked - stacked.mean(0), full_matrices=False)
        points = torch.nn.functional.pad(left * sizes, (0, 2))[:, :2].round(decimals=3)
        labels = [self.stream.class_names[label] for label in self._drift_samples().labels]
        return {"drift": {"labels": labels, "points": points.view(len(embeddings), -1, 2).tolist()}}

    def memory_bytes(self) -> int:
        return bytes_in({k: v for k, v in self.strategy.state_dict().items() if k != "generator"})

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "strategy": self.strategy.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.strategy.load_state_dict(state["strategy"])

    def _network(self, cell: str) -> nn.Module:
        if not self._is_recurrent:
            return ImageNetwork(self.stream, self.recipe)
        sizes = self.stream.input_shape[1], self.recipe.hidden_size
        stack = ProgressiveRNN(*sizes, cell, stable_memory=cell != "lmn")
        stack.add_task(len(self.stream.class_names))
        start_memory(stack, self.recipe, self.stream.lengths[0])
        return stack

    def _needs_x_alone(self) -> bool:
        """Whether the user's model gets batches without the task or the lengths."""
        if self.setup.make_model is None or self.stream.kind != SEQUENCES:
            is_own = self.setup.make_model is not None
            return is_own and self.stream.kind == IMAGES and not self.recipe.task_incremental
        try:
            inspect.signature(unwrapped(self.model).forward).bind("x", "lengths")
        except TypeError:
            if self.stream.is_ragged:
                raise SettingError(
                    "the sequences differ in length, so the model's forward must take (x, lengths)"
                ) from None
            return True
        return False

    def _drift_samples(self) -> SampleSet:
        return self.stream.tasks[0].test.at_most(_DRIFT_SAMPLES)


@torch.no_grad()
def _limit_gains(cells: list[LMN]) -> None:
    """Lowers each singular value of `w_mm` that is above 1 to 1, and leaves the others."""
    for cell in cells:
        w = in_float64(cell.w_mm)
        if w.isfinite().all():
            squares, directions = torch.linalg.eigh(w.T @ w)
            excess = 1 - squares.clamp(min=1).rsqrt()
            cell.w_mm.copy_(w - (w @ directions * excess) @ directions.T)


class JointLearner(NetworkLearner):
    """The upper bound: keeps all data, and adds a batch of each earlier task to every step."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, lambda learner: Naive(learner.model))
        self._earlier: list[Iterator[Batch]] = []

    def start_task(self, index: int) -> None:
        super().start_task(index)
        self._earlier = [self.draw(task, torch.default_generator) for task in range(index)]

    def step(self, batch: Batch) -> Tensor:
        batches = [batch, *map(next, self._earlier)]
        losses = [self.loss(self.forward(self.model, own), own) for own in batches]
        return minimise(torch.stack(losses).mean(), self.model, self.optimizers)

    def memory_bytes(self) -> int:
        batches = (
            batch for task in self.stream.tasks for batch in task.train.bounded_batches(1024)
        )
        if self.stream.kind == SEQUENCES:
            return sum(int(lengths.sum()) * x[0, 0].nbytes for x, lengths, _ in batches)
        return sum(bytes_in(batch[0]) for batch in batches)
