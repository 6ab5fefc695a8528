"""The sum over samples of squared per-sample gradients, for any model.

In general that takes a pass per sample. But in the usual layers, one pass on a whole batch gives
each sample's input and output gradient, and those two give its gradient.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastcl._model.batches import Samples
from fastcl._model.bound import BoundModel
from fastcl._model.checkpointing import is_checkpointed
from fastcl._model.parameters import ByName, trainable, wide_dtype
from fastcl._precision import as_real, widened
from fastcl.strategies._fisher.layer_calls import Call, Recorder, Recording
from fastcl.strategies._fisher.sample_gradients import add_squared_sums, gradients_of

# Pairs of values and weights. Each pair's weighted sum over one sample gives a gradient to square.
Objectives = list[tuple[Tensor, Tensor]]
# Also gives the number of samples that the loss does not ignore; or None, to get them one by one.
MakeObjectives = Callable[[Any, Samples], tuple[Objectives, int] | None]
Advance = Callable[[float], None]  # Receives the share of a batch that has just been done.
Totals = dict[Tensor, Tensor]


def sum_squared_gradients(
    model: BoundModel,
    objectives: MakeObjectives,
    loader: Iterable[Samples],
    advance: Advance,
) -> tuple[ByName, int]:
    """The sums by parameter name, and the number of samples."""
    parameters = trainable(model.module)
    totals = {p: _zeros_like(as_real(p)) for p in parameters.values()}
    count, record = 0, None
    # A record holds every layer's input, and gives gradients for whole parameters.
    may_record = not (is_checkpointed(model.module) or model.sharding)

    def add_one_by_one(samples: Samples, remaining: list[Tensor]) -> int:
        counted = 0
        for index in range(samples.size):
            sample = samples.take(slice(index, index + 1))
            pairs, counts = objectives(model.run(sample.batch), sample) or ([], 0)
            _add_alone(totals, remaining, pairs, lambda share: advance(share / samples.size))
            counted += counts
        return counted

    with torch.enable_grad(), model.extra_pass(), model.collecting(totals, squares=True):
        for samples in loader:
            remaining, counted = list(totals), samples.size
            if (
                may_record
                and samples.size > 1
                and (record := record or Recorder(model, samples)).layers
            ):
                remaining, counted = _add_together(
                    totals, record(samples), objectives, samples, advance
                )
            count += add_one_by_one(samples, remaining) if remaining else counted
    return {name: totals[parameter] for name, parameter in parameters.items()}, count


def _zeros_like(weights: Tensor) -> Tensor:
    return weights.new_zeros(weights.shape, dtype=wide_dtype(weights))


def _add_alone(
    totals: Totals, parameters: list[Tensor], pairs: Objectives, advance: Advance
) -> None:
    for values, weights in pairs:
        if values.requires_grad:
            grads = torch.autograd.grad(values, parameters, weights, True, allow_unused=True)
            for parameter, grad in zip(parameters, grads, strict=True):
                if grad is not None:
                    dense = widened(as_real(grad.to_dense()))
                    totals[parameter].addcmul_(dense, dense)
        advance(1 / len(pairs))


def _add_together(
    totals: Totals, whole: Recording, objectives: MakeObjectives, samples: Samples, advance: Advance
) -> tuple[list[Tensor], int]:
    """Returns the parameters that still need a pass per sample, and the samples that count."""
    if (made := objectives(whole.output, samples)) is None:
        return list(totals), 0
    pairs = [pair for pair in made[0] if pair[0].requires_grad]
    covered, others = whole.uses_behind([values for values, _ in pairs])
    uses = {parameter: calls for parameter, calls in covered.items() if parameter in totals}
    remaining = [parameter for parameter in totals if parameter in others]
    calls = {id(call): call for group in uses.values() for call in group}
    # A linear layer on one row x has the gradient d x', so the objectives' d can be pooled first.
    pooled: dict[int, Any] = {key: 0 for key, call in calls.items() if _is_flat(call, uses)}

    for values, weights in pairs if calls else ():
        edges = [call.output for call in calls.values()]
        grads = torch.autograd.grad(values, edges, weights, True, allow_unused=True)
        incoming = {key: grad for key, grad in zip(calls, grads, strict=True) if grad is not None}
        for key in pooled.keys() & incoming.keys():
            pooled[key] = pooled[key] + widened(incoming.pop(key)).square()
        _add_layers(totals, uses, incoming)
        advance(0 if remaining else 1 / len(pairs))
    _add_layers(
        totals, uses, {k: sums.sqrt() for k, sums in pooled.items() if torch.is_tensor(sums)}
    )
    return remaining, made[1]


def _is_flat(call: Call, uses: dict[Tensor, list[Call]]) -> bool:
    is_alone = all(len(uses.get(weight, ())) < 2 for weight in call.layer.parameters(recurse=False))
    return isinstance(call.layer, nn.Linear) and call.input.ndim == 2 and is_alone


@torch.no_grad()
def _add_layers(
    totals: Totals, uses: dict[Tensor, list[Call]], incoming: dict[int, Tensor]
) -> None:
    """`incoming` has the output gradients of some calls, by their `id`."""
    for parameter, calls in uses.items() if incoming else ():
        gradients = [
            gradients_of(call.layer, name, call.input, incoming[id(call)])
            for call in calls
            if id(call) in incoming
            for name, weight in call.layer._parameters.items()
            if weight is parameter
        ]
        if gradients:
            add_squared_sums(totals[parameter], gradients, len(calls[0].input))
