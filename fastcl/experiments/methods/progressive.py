"""A-LMN and A-LSTM: one recurrent module per task, with no gate."""

from collections.abc import Iterator

from torch import Tensor

from fastcl.estimators.gim.linear_memory import settle_memories, start_memory
from fastcl.estimators.gim.optimizer import make_optimizer, minimise
from fastcl.experiments.methods.frozen import FrozenOutputs
from fastcl.experiments.methods.learner import Learner, Setup, likeliest, positions_among
from fastcl.experiments.scenarios.stream import Batch
from fastcl.nn import ProgressiveRNN


class ProgressiveLearner(Learner):
    """The newest module answers, unless told the task."""

    model: ProgressiveRNN
    freezes_tasks = True

    def __init__(self, setup: Setup, cell: str) -> None:
        super().__init__(setup)
        sizes = self.stream.input_shape[1], self.recipe.hidden_size
        is_stable = self.recipe.stable_memory or cell != "lmn"
        self.model = ProgressiveRNN(*sizes, cell, stable_memory=is_stable).to(setup.device)
        self._frozen = FrozenOutputs(self.model)

    def start_task(self, index: int) -> None:
        self.model.add_task(len(self.stream.tasks[index].classes))
        start_memory(self.model, self.recipe, self.stream.lengths[index])
        self.optimizers = [make_optimizer(self.model, self.recipe, self.stream.lengths[index])]

    def step(self, batch: Batch) -> Tensor:
        loss = self.stream.objective.loss(*self._outputs(batch, self.model.task_count - 1))
        if self.recipe.orthogonality:
            loss = loss + self.recipe.orthogonality * self.model.orthogonality_penalty()
        return minimise(loss, self.model, self.optimizers)

    def end_task(self, index: int) -> None:
        settle_memories(self.model)  # The next `add_task` freezes this module.

    def can_predict(self, index: int) -> bool:
        return index < self.model.task_count

    def answers(self, batch: Batch, task: int | None) -> Tensor:
        task = self.model.task_count - 1 if task is None else task
        return likeliest(self.model(*batch[:2], task), self.setup.classes_of(task))

    def hits(self, batch: Batch, task: int | None) -> Tensor:
        if hits_by_step := self.stream.objective.hits_by_step:
            return hits_by_step(self.model(*batch[:2], task, per_step=True), batch)
        return super().hits(batch, task)

    def test_answers(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        classes = self.setup.classes_of(self.model.task_count - 1)
        for number, (x, lengths, y) in enumerate(self.read(self.stream.tasks[index].test)):
            yield likeliest(self._frozen.every_output((index, number), x, lengths)[-1], classes), y

    def _outputs(self, batch: Batch, task: int) -> tuple[Tensor, Batch]:
        """One module's outputs, and the batch with its labels counted as that module counts."""
        x, lengths, y = batch
        per_step = self.stream.objective.per_step
        if not per_step:
            classes = self.setup.classes_of(task)
            y = positions_among(classes, y)
        return self.model(x, lengths, task, per_step=per_step), (x, lengths, y)
