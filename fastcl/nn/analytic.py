"""Picks a task for a sequence with a ridge classifier on random features."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from fastcl._checks import check_per_sample, check_sequences, checked_count
from fastcl._devices import kept_random_state
from fastcl._precision import cast, without_autocast
from fastcl._ranks import Ranks
from fastcl.nn import _convolutions, _gram, _reservoir
from fastcl.nn._features import Features, calibrated, features_of, has_reservoir
from fastcl.nn._growing import GrowingModule
from fastcl.nn.gate import Batches, Gate
from fastcl.nn.ridge import RidgeHead
from fastcl.ops._lengths import checked_lengths, real_steps
from fastcl.ops._library import is_eager

_SHARPNESS = 12.0  # From scores, which aim at 0 or 1, to log-odds.
_DOUBT = 0.3  # An expert trained on little data is often sure and wrong; this limits its veto.


class AnalyticGate(Gate, GrowingModule):
    """A classifier over the classes of all tasks that needs no gradient and keeps no sample.

    It keeps two sums over the samples' features, and solves for its weights after each task. That
    gives what training on all tasks at once would. The features are random dilated convolutions,
    whose scales and thresholds come from the first task alone.

    Args:
        input_size: The channels of each step.
        units: Matters only to load a state of format 1, whose features come from two reservoirs
            with this many units each.
        features: Random features, each of which gives two columns. The state grows with their
            square, to 33 MB by default, and is smaller while there are fewer samples than features.

    Example:
        >>> gate, x = AnalyticGate(3, features=100), torch.randn(6, 10, 3)
        >>> gate.learn_task([(x, None, torch.arange(6) % 2)], class_count=2)
        >>> gate.scores(x).shape
        torch.Size([6, 2])
    """

    name = "analytic"
    _state: dict[str, Tensor]

    def __init__(self, input_size: int, units: int = 128, features: int = 2000) -> None:
        super().__init__()
        self.input_size = checked_count("input_size", input_size)
        self.units = checked_count("units", units)
        self.features = checked_count("features", features)
        with torch.device("cpu"):
            self._start(_convolutions.blank(self.input_size, self.features))
        self.class_counts: list[int] = []  # of each task learned so far
        self._ready: tuple[Features, Tensor] | None = None

    def end_task(self, batches: Batches, class_counts: list[int], process_group: Any) -> None:
        if not self.awaits_end(len(class_counts)):
            raise RuntimeError("this task has ended already; call add_task for the next")
        if process_group is None and dist.is_available() and dist.is_initialized():
            process_group = dist.group.WORLD
        self.learn_task(batches, class_counts[-1], process_group)

    def awaits_end(self, task_count: int) -> bool:
        return len(self.class_counts) < task_count

    @torch.no_grad()
    def learn_task(self, batches: Batches, class_count: int, process_group: Any = None) -> None:
        """Adds a task from its `(x, lengths, y)`, with `y` counted from 0 within the task.

        The first task is read four times. With a `process_group`, each rank passes its own shard.
        If this fails, nothing has changed.
        """
        class_count = checked_count("class_count", class_count)
        ranks = Ranks(process_group, self._placement.device)
        state = dict(self._state)
        with kept_random_state(self._placement.device), without_autocast(self._placement.device):
            if not self.class_counts:
                batches = list(batches) if isinstance(batches, Iterator) else batches
                state = ranks.gather(state)[0]
                state = calibrated(state, lambda: (own[:2] for own in self._read(batches)), ranks)
            features = features_of(state, self._placement.device)
            gram, sums = ranks.together(lambda: self._sums(features, batches, class_count))
        if ranks.size > 1:
            own = _gram.triangle(gram), sums
            gram, sums = (ranks.add_up(value.to(features.device)).cpu() for value in own)
        if not gram.any():
            raise ValueError("loader yielded no samples; pass the task's data, in a fresh iterator")

        state["gram"] = _gram.anonymous(_gram.added(state["gram"], gram)).float()
        state[f"class_sums_{len(self.class_counts)}"] = sums.float()
        counts = [*self.class_counts, class_count]
        gram = state["gram"].double()
        inverse = _gram.inverse(gram, _gram.even_penalty(_gram.diagonal(gram), features.ridge))
        weight = inverse(_joined(state, "class_sums", len(counts)).double())
        for task, part in enumerate(ranks.gather(weight.float())[0].split(counts, 1)):
            state[f"weight_{task}"] = part.clone(memory_format=torch.contiguous_format)
        self._state, self.class_counts, self._ready = state, counts, None

    @torch.no_grad()
    def scores(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Near 1 for the right class and 0 for others: [B, C], over each task's classes in turn."""
        if not self.class_counts:
            raise RuntimeError("the gate has learned no task yet")
        device = self._placement.device
        ready = self._ready
        if ready is None or ready[0].device != device:
            weight = _joined(self._state, "weight", len(self.class_counts))
            ready = features_of(self._state, device), weight.to(device, torch.float32)
        if is_eager():  # A tracer's tensors must not outlive it.
            self._ready = ready
        features, weight = ready
        lengths = self._checked(x, lengths)
        with without_autocast(device):
            return features(x, lengths) @ weight

    def novelty(
        self, x: Tensor, lengths: Tensor | None = None, *, labels: Tensor | None = None
    ) -> Tensor:
        """The least error, [B]: high for a sequence from no known task, infinite for a NaN.

        If a class has come in several tasks, pass `labels` [C], which names each column of
        `scores`. Columns with one label then count as one.
        """
        if labels is None:
            return super().novelty(x, lengths)
        check_per_sample("labels", labels, sum(self.class_counts))
        scores = self.scores(x, lengths)
        firsts = (labels[:, None] == labels).int().argmax(1).to(scores.device)
        scores = _by_label(scores, firsts)
        errors = distances_to(scores, scores[:, firsts].amax(1, keepdim=True))[:, 0]
        return cast(errors.masked_fill(errors.isnan(), math.inf), self._placement.dtype)

    def errors(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The squared distance from the scores to the nearest ideal ones of each task, [B, N]."""
        scores = self.scores(x, lengths)
        best = torch.stack([part.amax(1) for part in scores.split(self.class_counts, 1)], 1)
        return cast(distances_to(scores, best), self._placement.dtype)

    def extra_repr(self) -> str:
        return f"{self.input_size}, units={self.units}, features={self.features}"

    def _novelty(self, x: Tensor, lengths: Tensor | None, labels: Tensor) -> Tensor:
        return self.novelty(x, lengths, labels=labels)

    def _evidence(self, x: Tensor, lengths: Tensor | None, earlier: Tensor | None = None) -> Tensor:
        return self.scores(x, lengths)

    def _weigh(self, evidence: Tensor, experts: list[Tensor], labels: Tensor | None) -> Tensor:
        """Multiplies the two classifiers' odds, having first made each expert less certain.

        An expert that has diverged abstains, and leaves the answer to the gate.
        """
        odds = _SHARPNESS * evidence
        if labels is not None:  # A label has the odds of its summed score, shared among its tasks.
            shares = odds.softmax(1).clamp(min=torch.finfo(odds.dtype).tiny)
            odds = (
                _by_label(odds, labels)[:, labels]
                + (shares / _by_label(shares, labels)[:, labels]).log()
            )
        chances = torch.cat(experts, 1).exp()
        even = chances.new_tensor([1 / count for count in self.class_counts for _ in range(count)])
        chances = torch.where(chances.isnan(), even, chances)
        return odds + chances.lerp(even, _DOUBT).log()

    def _overrules_experts(self, evidence: Tensor) -> bool:
        """In `_weigh`, an expert's factor lies between _DOUBT / its classes and 1."""
        if evidence.shape[1] < 2:
            return False
        veto = math.log(max(self.class_counts) / _DOUBT) / _SHARPNESS
        best, second = evidence.topk(2).values.unbind(1)
        return bool((best - second > veto).all())

    def _checked(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        check_sequences(x, self.input_size, self._placement)
        lengths = checked_lengths(lengths, x)
        return torch.full(x.shape[:1], x.shape[1], device=x.device) if lengths is None else lengths

    def _read(self, batches: Batches) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for x, given, y in batches:
            lengths = self._checked(x, given)
            check_per_sample("y", y, len(x))
            if not (x.isfinite() | ~real_steps(lengths, x.shape[1])).all():
                raise ValueError("x must be finite, since one NaN would spoil the gate for good")
            yield x, lengths, y.to(x.device, torch.int64)

    def _sums(
        self, features: Features, batches: Batches, class_count: int
    ) -> tuple[Tensor, Tensor]:
        """Of each sample's features times themselves, and times its one-hot class."""
        head = RidgeHead(features.width)
        for x, lengths, y in self._read(batches):
            if not ((y >= 0) & (y < class_count)).all():
                raise ValueError(f"y must be in 0..{class_count - 1}, got {y.unique().tolist()}")
            head.add(features(x, lengths), y)
        gram, sums = head.totals()
        return gram, pad(sums, (0, class_count - sums.shape[1]))

    def _start(self, weights: dict[str, Tensor]) -> None:
        # Plain CPU tensors, not buffers: DistributedDataParallel would broadcast those at every
        # step, and `.half()` would ruin the sums.
        self._state = weights | {"gram": _gram.empty(features_of(weights).width)}

    def _empty_copy(self) -> "AnalyticGate":
        return AnalyticGate(self.input_size, self.units, self.features)

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        """A state brings its own kind of features, and its own form of the Gram matrix."""
        if not self.class_counts:
            self._start(
                _reservoir.blank(self.input_size, self.units, self.features)
                if has_reservoir(state)
                else _convolutions.blank(self.input_size, self.features)
            )
        width = features_of(self._state).width
        if "gram" in state and _gram.fits(state["gram"], width):
            self._state["gram"] = state["gram"].float()
        while (key := f"weight_{len(self.class_counts)}") in state:
            blank = torch.zeros(width, state[key].shape[-1], dtype=torch.float32, device="cpu")
            self._state |= {key: blank, key.replace("weight", "class_sums"): blank}
            self.class_counts.append(blank.shape[1])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: value for name, value in self._state.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        own = self._make_room_for(state_dict, prefix)
        self._state = {
            name: own[name].detach().to("cpu", value.dtype, copy=True)
            for name, value in self._state.items()
        }
        self._ready = None


def _by_label(scores: Tensor, labels: Tensor) -> Tensor:
    """Ridge regression is linear in its targets, so the sum is what one column would have given."""
    return torch.zeros_like(scores).index_add_(1, labels, scores)


def distances_to(scores: Tensor, chosen: Tensor) -> Tensor:
    """Squared, to the one-hot scores of each `chosen` column."""
    return (scores.square().sum(1, keepdim=True) - 2 * chosen + 1).clamp(min=0)


def _joined(state: Mapping[str, Tensor], name: str, task_count: int) -> Tensor:
    return torch.cat([state[f"{name}_{task}"] for task in range(task_count)], 1)
