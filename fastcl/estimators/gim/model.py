"""A GIM with its input scaling and its labels, as one value. Each call that teaches is a task."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fastcl.data import Scaling, Sequences
from fastcl.estimators.gim.recipe import TrainingRecipe
from fastcl.estimators.gim.training import learn_task, make_gim
from fastcl.nn import GIM
from fastcl.nn.gim import without_idle_arguments

LARGEST_INPUT = 1e12  # in spreads, so that a glitch overflows nothing


@dataclasses.dataclass(frozen=True, eq=False)
class GimModel:
    """The GIM's own labels are places in `outputs`."""

    scaling: Scaling  # Unlike the analytic gate, the experts need one. The first call sets it.
    gim: GIM
    recipe: TrainingRecipe
    seed: int
    outputs: tuple[Any, ...] = ()
    counts: tuple[float, ...] = ()
    hidden: frozenset[int] = frozenset()  # Experts cannot forget, so `without` only hides.

    @classmethod
    def untaught(cls, samples: Sequences, cell: str, recipe: TrainingRecipe, seed: int) -> Self:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            gim = make_gim(samples.frames.shape[1], cell, recipe)
        return cls(Scaling.fit(samples.frames), gim, recipe, seed)

    @cached_property
    def shown(self) -> list[int]:
        """The outputs that it predicts."""
        return [output for output in self.gim.classes.tolist() if output not in self.hidden]

    @property
    def labels(self) -> tuple[Any, ...]:
        return tuple(self.outputs[output] for output in self.shown)

    @property
    def weights(self) -> list[float]:
        return [self.counts[output] for output in self.shown]

    def learned(
        self, samples: Sequences, labels: list[Any], on_progress: Callable[[float], None]
    ) -> Self:
        outputs = tuple(dict.fromkeys([*self.outputs, *sorted({*labels})]))
        places = {label: place for place, label in enumerate(outputs)}
        y = torch.tensor([places[label] for label in labels])
        scaled = Sequences(self.scaled(samples.frames), samples.lengths, y)

        gim = copy.deepcopy(self.gim).train()
        seeds = np.random.SeedSequence([self.seed, gim.task_count]).generate_state(2).tolist()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds[0])
            order = torch.Generator().manual_seed(seeds[1])
            learn_task(gim, scaled, self.recipe, order, on_progress)

        counts = Counter(labels)
        counts.update(dict(zip(self.outputs, self.counts, strict=True)))
        return dataclasses.replace(
            self,
            gim=gim.eval(),
            outputs=outputs,
            counts=tuple(counts[label] for label in outputs),
            hidden=self.hidden - {*y.tolist()},
        )

    def renamed(self, names: Mapping[Any, Any]) -> Self:
        outputs = tuple(names.get(label, label) for label in self.outputs)
        if len({*outputs}) < len(outputs):
            raise ValueError("a GIM cannot join or remove classes, since its experts learned them")
        return dataclasses.replace(self, outputs=outputs)

    def without(self, gone: Collection[Any]) -> Self:
        hidden = {output for output in self.shown if self.outputs[output] in gone}
        return dataclasses.replace(self, hidden=self.hidden | hidden)

    def scaled(self, x: Tensor) -> Tensor:
        return self.scaling(x).clamp_(-LARGEST_INPUT, LARGEST_INPUT)

    def answers(
        self, x: Tensor, lengths: Tensor, with_novelty: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The probabilities of its `labels`, and the novelty."""
        gim, outputs = self.gim, torch.cat(self.gim.task_classes).cpu()
        x = self.scaled(x).to(gim.classes.device)
        odds = gim._log_odds(gim._evidence(x, lengths), gim._outputs(x, lengths)).cpu().double()
        is_hidden = torch.tensor([output in self.hidden for output in outputs.tolist()])
        joint = odds.masked_fill(is_hidden, -math.inf).softmax(1)
        by_output = joint.new_zeros(len(x), len(self.outputs)).index_add_(1, outputs, joint)
        novelty = gim._novelty(x, lengths, self.hidden).cpu() if with_novelty else None
        return by_output[:, self.shown], novelty

    def tasks(self, x: Tensor, lengths: Tensor) -> Tensor:
        """The task that the gate picks for each."""
        return self.gim.route(self.scaled(x).to(self.gim.classes.device), lengths).cpu()

    def state(self) -> dict[str, Any]:
        return {
            "scaling": dataclasses.asdict(self.scaling),
            "arguments": self.gim.arguments(),
            "state": self.gim.state_dict(),
            "recipe": dataclasses.asdict(self.recipe),
            "seed": self.seed,
            "outputs": [*self.outputs],
            "counts": [*self.counts],
            "hidden": sorted(self.hidden),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        with torch.random.fork_rng(devices=[]):
            gim = GIM(**without_idle_arguments(state["arguments"]))
        gim.load_state_dict(state["state"])
        return cls(
            Scaling(**state["scaling"]),
            gim.eval(),
            TrainingRecipe(**state["recipe"]),
            state["seed"],
            tuple(state["outputs"]),
            tuple(state["counts"]),
            frozenset(state["hidden"]),
        )
