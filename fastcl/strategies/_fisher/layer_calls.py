"""Records a forward pass layer by layer, and finds the layers whose rows are the samples."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fastcl._model.batches import Samples
from fastcl._model.bound import BoundModel
from fastcl._model.losses import stand_in
from fastcl._model.outputs import logits_of
from fastcl._model.probes.trials import Trials, are_close
from fastcl.strategies._fisher.sample_gradients import Mapped, gradients_of, known_parameters


class Call(NamedTuple):
    layer: nn.Module
    input: Tensor
    version: int  # of the input, which later code may overwrite
    output: GradientEdge  # Unlike the tensor, this is unharmed by an in-place activation.


class Recording:
    """One forward pass, with those calls of `layers` that have a row for each sample.

    An embedding of positions is looked up once, and broadcast. With `spreads`, its output is
    expanded to the batch, so that each sample has its own gradient there.
    """

    def __init__(
        self,
        model: BoundModel,
        samples: Samples,
        layers: Iterable[nn.Module],
        spreads: Collection[nn.Module],
    ) -> None:
        self._size, self._spreads = samples.size, spreads
        self.calls: list[Call] = []
        self.unspread: set[nn.Module] = set()  # the embeddings that lack a row for each sample
        with contextlib.ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(self._record, prepend=True))
            self.output = model.run(samples.batch)

    def uses_behind(self, values: list[Tensor]) -> tuple[dict[Tensor, list[Call]], set[Tensor]]:
        """The parameters that `values` read in recorded calls alone, and the others they read."""
        counts, nodes = _count_uses(values)
        uses: dict[Tensor, list[Call]] = defaultdict(list)
        for call in self.calls:
            if call.output.node in nodes and call.input._version == call.version:
                for parameter in known_parameters(call.layer).values():
                    uses[parameter].append(call)
        covered = {weight: calls for weight, calls in uses.items() if counts[weight] == len(calls)}
        return covered, counts.keys() - covered.keys()

    def _record(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        is_plain = len(inputs) == 1 and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)
        if not is_plain or not output.requires_grad:
            return output
        x = inputs[0].detach()
        if layer in self._spreads:
            rows = x.shape[1:] if x.ndim > 1 and len(x) == 1 else x.shape
            x, output = x.expand(self._size, *rows), output.expand(self._size, *rows, -1)
        if output.ndim > 1 and x.shape[:1] == output.shape[:1] == (self._size,):
            self.calls.append(Call(layer, x, x._version, get_gradient_edge(output)))
        elif isinstance(layer, nn.Embedding):
            self.unspread.add(layer)
        return output


class Recorder:
    """Tries the model on three samples, and records only the layers that prove to keep them apart.

    Shapes alone cannot tell, since a table or a time axis may be as long as the batch.
    """

    def __init__(self, model: BoundModel, samples: Samples) -> None:
        self._model = model
        self.layers = [layer for layer in model.module.modules() if known_parameters(layer)]
        self._spreads: set[nn.Module] = set()
        three = samples.take(torch.tensor([0, 1, samples.size - 1], device="cpu"))
        with torch.no_grad():
            alone = logits_of(model.run(samples.take(slice(1, 2)).batch))
        alone = model.precision.rounded(alone, model.module)
        trial = self(three)
        if trial.unspread:
            self._spreads = trial.unspread
            spread = Trials().attempt(self, three)  # The model may need the shape that it had.
            if spread is not None and _has_in_the_middle(spread.output, alone):
                trial = spread
            else:
                self._spreads = set()
        self.layers = _separate(trial) if _has_in_the_middle(trial.output, alone) else []
        self._spreads &= {*self.layers}

    def __call__(self, samples: Samples) -> Recording:
        return Recording(self._model, samples, self.layers, self._spreads)


def _has_in_the_middle(output: Any, alone: Any) -> bool:
    logits = logits_of(output)
    if not isinstance(logits, Tensor) or logits.shape[:1] != (3,) or not logits.requires_grad:
        return False
    middle = logits[1].detach()
    return middle.numel() == alone.numel() and are_close(
        middle.flatten().to(alone), alone.flatten()
    )


def _separate(trial: Recording) -> list[nn.Module]:
    """The layers in which the middle sample's output has no gradient on the other rows."""
    if not trial.calls:
        return []
    middle = logits_of(trial.output)[1]
    edges = [call.output for call in trial.calls]
    grads = torch.autograd.grad(middle, edges, stand_in(middle).to(middle), allow_unused=True)
    unfit = {
        call.layer
        for call, grad in zip(trial.calls, grads, strict=True)
        if grad is not None and (grad[::2].any() or not _can_map(call, grad))
    }
    return [
        layer for layer in dict.fromkeys(call.layer for call in trial.calls) if layer not in unfit
    ]


def _can_map(call: Call, grad: Tensor) -> bool:
    name = next(iter(known_parameters(call.layer)))
    gradients = gradients_of(call.layer, name, call.input, grad)
    try:
        return not isinstance(gradients, Mapped) or gradients.of(slice(1)) is not None
    except RuntimeError:  # A fused kernel may have no rule for vmap.
        return False


def _leaf_behind(node: Any) -> Tensor | None:
    """Autocast casts a weight once for all its uses, so a cast counts as the weight itself."""
    if type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)


def _count_uses(outputs: list[Tensor]) -> tuple[Counter[Tensor], set[Any]]:
    """How many operations behind `outputs` read each leaf tensor, and all those operations."""
    uses: Counter[Tensor] = Counter()
    seen: set[Any] = {output.grad_fn for output in outputs} - {None}
    pending = list(seen)
    while pending:
        for node, _ in pending.pop().next_functions:
            if (leaf := _leaf_behind(node)) is not None:
                uses[leaf] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return uses, seen
