"""Picks a task for a sequence with the analytic classifier."""

import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastcl._checks import check_per_sample, check_sequences, checked_count
from fastcl._devices import cpu_by_default, kept_random_state
from fastcl._precision import at_least_float32, cast, widened, without_autocast
from fastcl._ranks import Ranks
from fastcl._stored import gates as stored
from fastcl.analytic.features import Columns, SequenceFeatures
from fastcl.analytic.model import Model
from fastcl.analytic.router import AnalyticRouter, Groups, Router, groups_of
from fastcl.nn._by_length import by_length
from fastcl.nn._growing import GrowingModule
from fastcl.nn.gate import Batches, Gate
from fastcl.ops._lengths import checked_lengths, real_steps
from fastcl.ops._library import is_eager

_Batch = tuple[Tensor, Tensor, Tensor]

EXPERT_DOUBT = (
    0.3  # An expert trained on little data is often sure and wrong; this limits its veto.
)
_SEQUENCES_FOR_LENGTH = 1000


class AnalyticGate(Gate, GrowingModule):
    """A classifier over the classes of all tasks that needs no gradient and keeps no sample.

    It is the model of `SequenceClassifier`. It keeps sums over features that need no data, and
    solves after each task. That gives what training on all tasks at once would.

    Args:
        input_size: The channels of each step.
        units: Matters only to load a gate that the first release of 0.1.0 stored, whose features
            come from two reservoirs with this many units each.
        features: Random features, each of which gives nearly five columns. The state grows with
            their square, and is smaller while there are fewer samples than features.
        length: The usual length of a sequence, which sets the dilations. By default it is the
            median of the first 1,000 sequences.

    Example:
        >>> gate, x = AnalyticGate(3, features=100), torch.randn(6, 10, 3)
        >>> gate.learn_task([(x, None, torch.arange(6) % 2)], class_count=2)
        >>> gate.scores(x).shape
        torch.Size([6, 2])
    """

    name = "analytic"
    checks_own_state = True
    length: int | None = None
    _ready: tuple[Any, Router] | None  # with the device and the precision that it is for

    def __init__(
        self, input_size: int, units: int = 128, features: int = 2000, *, length: int | None = None
    ) -> None:
        super().__init__()
        self.input_size = checked_count("input_size", input_size)
        self.units = checked_count("units", units)
        self.features = checked_count("features", features)
        self.length = None if length is None else checked_count("length", length)
        seed = torch.randint(2**31, (), device="cpu")
        self._adopt({"seed": seed, "feature_count": seed.new_tensor(self.features)})

    def end_task(self, batches: Batches, labels: list[list[int]], process_group: Any) -> None:
        if not self.awaits_end(len(labels)):
            raise RuntimeError("this task has ended already; call add_task for the next")
        if process_group is None and dist.is_available() and dist.is_initialized():
            process_group = dist.group.WORLD
        groups = groups_of([*itertools.chain(*labels)])
        self._learn(batches, len(labels[-1]), groups, process_group)

    def awaits_end(self, task_count: int) -> bool:
        return len(self.class_counts) < task_count

    def learn_task(self, batches: Batches, class_count: int, process_group: Any = None) -> None:
        """Adds a task. If this fails, nothing has changed.

        Args:
            batches: The task's `(x, lengths, y)`, with `y` counted from 0. They are read once.
            class_count: How many classes the task has.
            process_group: The ranks that learn together. Each passes its own shard.
        """
        outputs = sum(self.class_counts) + checked_count("class_count", class_count)
        self._learn(batches, class_count, groups_of(range(outputs)), process_group)

    @torch.no_grad()
    def scores(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Gives scores `[B, C]`, near 1 for the right class and near 0 for the others.

        The columns are each task's classes in turn.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        with without_autocast(self._placement.device):
            router = self._router()
            return router.scores(self._features(router, x, lengths))

    def novelty(
        self, x: Tensor, lengths: Tensor | None = None, *, labels: Tensor | None = None
    ) -> Tensor:
        """Gives `[B]`, which is high for a sequence from no known task, and infinite for a NaN.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
            labels: If a class has come in several tasks, a label `[C]` for each column of `scores`.
                Columns with one label then count as one.
        """
        outputs = sum(self.class_counts)
        if labels is None:
            return self._novelty(x, lengths, range(outputs))
        check_per_sample("labels", labels, outputs)
        return self._novelty(x, lengths, labels.tolist())

    def errors(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Says how badly each sequence fits each task, as `[B, N]`.

        That is the squared distance from its scores to the nearest ideal ones of the task.

        Args:
            x, lengths: Sequences `[B, T, D]`, and optionally the number of steps of each, `[B]`.
        """
        scores = self.scores(x, lengths)
        best = torch.stack([part.amax(1) for part in scores.split(self.class_counts, 1)], 1)
        errors = scores.square().sum(1, keepdim=True) - 2 * best + 1
        return cast(errors.clamp(min=0), self._placement.dtype)

    def extra_repr(self) -> str:
        return f"{self.input_size}, units={self.units}, features={self.features}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ready": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt(self._state)

    @torch.no_grad()
    def _novelty(
        self, x: Tensor, lengths: Tensor | None, labels: Sequence[int], hidden: Collection[int] = ()
    ) -> Tensor:
        groups = groups_of(labels)
        hidden = {group for group in groups if labels[group] in hidden}
        with without_autocast(self._placement.device):
            router = self._router()
            novelty = router.novelty(self._features(router, x, lengths), groups, hidden)
        return cast(novelty.masked_fill(novelty.isnan(), math.inf), self._placement.dtype)

    @torch.no_grad()
    def _evidence(
        self, x: Tensor, lengths: Tensor | None, labels: Sequence[int], earlier: Any = None
    ) -> Tensor:
        """The log-odds of each output. Those of a label are shared among its tasks."""
        groups, apart = groups_of(labels), groups_of(range(len(labels)))
        with without_autocast(self._placement.device):
            router = self._router()
            features = self._features(router, x, lengths)
            odds = router.logits(features, groups)
            if groups == apart:
                return odds
            shares = router.logits(features, apart).softmax(1)
        shares = shares.clamp(min=torch.finfo(shares.dtype).tiny)
        firsts = shares.new_tensor(groups, dtype=torch.int64)
        totals = torch.zeros_like(shares).index_add_(1, firsts, shares)
        return odds + (shares / totals[:, firsts]).log()

    def _weigh(self, evidence: Tensor, experts: list[Tensor]) -> Tensor:
        """Multiplies the two classifiers' odds, having first made each expert less certain.

        An expert that has diverged abstains, and leaves the answer to the gate.
        """
        chances = torch.cat(experts, 1).exp()
        even = chances.new_tensor([1 / count for count in self.class_counts for _ in range(count)])
        chances = torch.where(chances.isnan(), even, chances)
        return evidence + chances.lerp(even, EXPERT_DOUBT).log()

    def _overrules_experts(self, evidence: Tensor) -> bool:
        """In `_weigh`, an expert's factor lies between EXPERT_DOUBT / its classes and 1."""
        if evidence.shape[1] < 2:
            return False
        best, second = evidence.topk(2).values.unbind(1)
        return bool((best - second > math.log(max(self.class_counts) / EXPERT_DOUBT)).all())

    def _router(self) -> Router:
        if not self.class_counts:
            raise RuntimeError("the gate has learned no task yet")
        place = self._placement.device, at_least_float32(self._placement.dtype)
        if self._ready is not None and self._ready[0] == place:
            return self._ready[1]
        kind = stored.RidgeRouter if stored.has_fitted_features(self._state) else AnalyticRouter
        router = kind(self._state, *place)
        if is_eager():  # A tracer's tensors must not outlive it.
            self._ready = place, router
        return router

    def _features(self, router: Router, x: Tensor, lengths: Tensor | None) -> Columns:
        lengths = self._checked(x, lengths)
        return by_length(router.features, widened(x), lengths)

    def _checked(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        check_sequences(x, self.input_size, self._placement)
        lengths = checked_lengths(lengths, x)
        return torch.full(x.shape[:1], x.shape[1], device=x.device) if lengths is None else lengths

    def _read(self, batches: Batches, class_count: int) -> Iterator[_Batch]:
        for x, given, y in batches:
            lengths = self._checked(x, given)
            check_per_sample("y", y, len(x))
            if not (x.isfinite() | ~real_steps(lengths, x.shape[1])).all():
                raise ValueError("x must be finite, since one NaN would spoil the gate for good")
            if not ((y >= 0) & (y < class_count)).all():
                raise ValueError(f"y must be in 0..{class_count - 1}, got {y.unique().tolist()}")
            if len(x):
                yield x, lengths, y

    @torch.no_grad()
    def _learn(self, batches: Batches, class_count: int, groups: Groups, group: Any) -> None:
        device = self._placement.device
        ranks = Ranks(group, device)
        with kept_random_state(device), without_autocast(device):
            read = self._read(batches, class_count)
            first = ranks.together(lambda: _first_batches(read))
            lengths = ranks.gather([length for _, part, _ in first for length in part.tolist()])
            if not any(lengths):
                raise ValueError(
                    "loader yielded no samples; pass the task's data, in a fresh iterator"
                )
            router = self._learner(ranks, [*itertools.chain(*lengths)])
            part = ranks.together(lambda: self._sums(router, itertools.chain(first, read)))
            parts = ranks.gather_on_first(part)

            def state() -> dict[str, Tensor]:
                with cpu_by_default():
                    task = sum(parts[1:], parts[0])
                    return {} if ranks.rank else router.state_after(task, class_count, groups)

            self._adopt(ranks.from_first(ranks.together(state)))

    def _learner(self, ranks: Ranks, lengths: list[int]) -> Router:
        """The first task draws the features, from the first rank's seed."""
        place = self._placement.device, at_least_float32(self._placement.dtype)
        if self.class_counts:
            return self._router()
        if stored.has_fitted_features(self._state):
            return stored.RidgeRouter(self._state, *place)
        seed = ranks.from_first(stored.seed_of(self._state))
        length = self.length or statistics.median_low(lengths)
        with cpu_by_default():
            features = SequenceFeatures.drawn(seed, self.input_size, length, self.features)
        return AnalyticRouter.untaught(seed, self.features, features, *place)

    def _sums(self, router: Router, batches: Iterator[_Batch]) -> Model:
        """Of this rank's samples, with the gate's outputs for labels."""
        first = sum(self.class_counts)
        featured = (
            (self._features(router, x, lengths), (first + y.long()).tolist(), x.new_ones(len(x)))
            for x, lengths, y in batches
        )
        return Model.blank(router.stored_features).learned(featured).pooled()

    def _adopt(self, state: dict[str, Tensor]) -> None:
        # Plain CPU tensors, not buffers: DistributedDataParallel would broadcast those at every
        # step, and `.half()` would ruin the sums.
        self._state = state
        self.class_counts = stored.class_counts_of(state)  # of each task learned so far
        self._ready = None

    def _grow_to(self, state: Mapping[str, Any]) -> None:
        """A state brings its own features. This only checks that it suits the gate."""
        settings = self.input_size, self.features
        if "feature_count" in state:
            channels = state.get("features.channels", self.input_size)
            suits = (int(channels), int(state["feature_count"])) == settings
        else:
            suits = stored.suits(state, *settings, self.units)
        if not suits:
            raise ValueError("the state is from an AnalyticGate with other settings, or from none")
        if stored.class_counts_of(state)[: len(self.class_counts)] != self.class_counts:
            raise ValueError(
                "the state has fewer or other tasks than this AnalyticGate; load it into a new one"
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: value for name, value in self._state.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        self._grow_to(state)
        self._adopt({name: value.detach().to("cpu", copy=True) for name, value in state.items()})


def _first_batches(batches: Iterator[_Batch]) -> list[_Batch]:
    """Enough to show the usual length. They are copies, since a loader may reuse its buffers."""
    first, count = [], 0
    for x, lengths, y in batches:
        first.append((x.clone(), lengths.clone(), y.clone()))
        count += len(x)
        if count >= _SEQUENCES_FOR_LENGTH:
            break
    return first
