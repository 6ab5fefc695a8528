"""The analytic classifier as GIM's gate, with an output for each class of each task.

Outputs that share a label are apart where a task is picked, and one class where a label is.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastcl._devices import cpu_by_default
from fastcl.analytic.features import Columns, Features, SequenceFeatures
from fastcl.analytic.model import Model
from fastcl.analytic.novelty import Novelty
from fastcl.analytic.predictor import Predictor
from fastcl.analytic.readout import Readout
from fastcl.analytic.state import State, part_of, prefixed

NEVER = -1e4  # the logit of an output that has had no sample
# The gate is the better judge, so its log-odds count for more than the experts'. This was chosen
# with `fastcl run --validation`.
SAY = 2.0
Groups = tuple[int, ...]  # for each output, the first one that has its label


class Router(Protocol):
    """What `AnalyticGate` asks of its state, on one device and in one precision."""

    features: Features  # on that device
    stored_features: Features  # as the state has them

    def scores(self, columns: Columns) -> Tensor:
        """[B, outputs], near 1 for the right one and near 0 for the others."""

    def logits(self, columns: Columns, groups: Groups) -> Tensor:
        """[B, outputs]. Those of one group are each the group's."""

    def novelty(self, columns: Columns, groups: Groups, hidden: Collection[int]) -> Tensor:
        """[B], as if the `hidden` groups were unknown."""

    def state_after(self, task: Model, class_count: int, groups: Groups) -> dict[str, Tensor]:
        """With one more task, whose labels are its outputs."""


class Classes(NamedTuple):
    """A predictor, and the group of each of its columns."""

    predictor: Predictor
    columns: list[int]

    def places(self, groups: Groups) -> list[int]:
        """Each output's column. One that has had no sample reads the column after the last."""
        places = {group: place for place, group in enumerate(self.columns)}
        return [places.get(group, len(places)) for group in groups]


class AnalyticRouter:
    def __init__(self, state: State, device: torch.device, dtype: torch.dtype) -> None:
        self._state, self._device, self._dtype = state, device, dtype
        self.stored_features: Features = SequenceFeatures.from_state(part_of(state, "features"))
        self.features: Features = self.stored_features.to(device, dtype)
        self._apart = groups_of(range(sum(state["class_counts"].tolist())))
        self._classes: dict[Groups, Classes] = {}

    @classmethod
    @cpu_by_default()
    def untaught(
        cls, seed: int, count: int, features: Features, device: torch.device, dtype: torch.dtype
    ) -> Self:
        """For the `features` that were drawn from this seed and count."""
        none = torch.zeros(0, dtype=torch.int64)
        state = {
            "seed": torch.tensor(seed),
            "feature_count": torch.tensor(count),
            "class_counts": none,
            "outputs": none,
            **Model.blank(features).state(),
        }
        return cls(state, device, dtype)

    def scores(self, columns: Columns) -> Tensor:
        return self.logits(columns, self._apart).softmax(1)

    def logits(self, columns: Columns, groups: Groups) -> Tensor:
        classes = self.classes(groups)
        logits, _ = classes.predictor._replace(novelty=None).of_columns(columns)
        if classes.columns == [*groups]:
            return SAY * logits
        places = logits.new_tensor(classes.places(groups), dtype=torch.int64)
        return pad(SAY * logits, (0, 1), value=NEVER).index_select(1, places)

    def novelty(self, columns: Columns, groups: Groups, hidden: Collection[int]) -> Tensor:
        _, novelty = self.classes(groups, hidden).predictor.of_columns(columns)
        assert novelty is not None
        return novelty

    def classes(self, groups: Groups, hidden: Collection[int] = ()) -> Classes:
        """With the outputs of each group as one class. A hidden one is never the likeliest."""
        classes = self._classes.get(groups) or self._restored(groups)
        self._classes[groups] = classes
        if not hidden:
            return classes
        readout = classes.predictor.readout
        bans = readout.priors.new_tensor([NEVER * (group in hidden) for group in classes.columns])
        readout = readout._replace(priors=readout.priors + bans)
        return classes._replace(predictor=classes.predictor._replace(readout=readout))

    @cpu_by_default()
    def state_after(self, task: Model, class_count: int, groups: Groups) -> dict[str, Tensor]:
        model = (self._model() + task).pooled()
        class_counts = [*self._state["class_counts"].tolist(), class_count]
        state = {
            "seed": self._state["seed"],
            "feature_count": self._state["feature_count"],
            "class_counts": torch.tensor(class_counts),
            "outputs": torch.tensor(model.labels),
            **model.state(solved=False),
            **prefixed("apart", _constants_of(model, groups_of(range(len(groups))))),
        }
        if len({*groups}) < len(groups):
            state |= prefixed("joined", _constants_of(model, groups))
        return state

    def _model(self) -> Model:
        return Model.from_state(self._state, SequenceFeatures, self._state["outputs"].tolist())

    def _restored(self, groups: Groups) -> Classes:
        """The state has the constants for the groups that were known when the last task ended."""
        constants = part_of(self._state, "apart" if groups == self._apart else "joined")
        if not constants or tuple(constants["groups"].tolist()) != groups:
            with cpu_by_default():
                constants = _constants_of(self._model(), groups)
        readout = Readout(**part_of(constants, "readout"))
        novelty = Novelty(**part_of(constants, "novelty"))
        predictor = Predictor(self.stored_features, readout, novelty)
        return Classes(predictor.to(self._device, self._dtype), constants["columns"].tolist())


def groups_of(labels: Sequence[int]) -> Groups:
    firsts: dict[int, int] = {}
    return tuple(firsts.setdefault(label, output) for output, label in enumerate(labels))


def _constants_of(model: Model, groups: Groups) -> dict[str, Tensor]:
    joined = model.renamed(dict(enumerate(groups)))
    _, readout, novelty = joined.predictor()
    assert novelty is not None
    return {
        "groups": torch.tensor(groups),
        "columns": torch.tensor(joined.labels),
        **prefixed("readout", readout.state()),
        **prefixed("novelty", novelty._asdict()),
    }
