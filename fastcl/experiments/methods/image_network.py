"""The networks of the embedding-regularization paper."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from fastcl.experiments.recipe import Recipe
from fastcl.experiments.scenarios.stream import Stream
from fastcl.nn import KAF


class ImageNetwork(nn.Sequential):
    """Three dense layers, or two blocks of convolutions, and then one head over all classes."""

    def __init__(self, stream: Stream, recipe: Recipe) -> None:
        shape, width = stream.input_shape, recipe.hidden_size
        layers: list[nn.Module] = []
        if stream.is_convolutional:
            sizes = [shape[0], _units(width, recipe), _units(2 * width, recipe)]
            for inputs, outputs in pairwise(sizes):
                layers += [nn.Conv2d(inputs, outputs, 3, padding=1), _activation(outputs, recipe)]
                layers += [nn.Conv2d(outputs, outputs, 3), _activation(outputs, recipe)]
                layers += [nn.MaxPool2d(2), nn.Dropout(0.25)]
            layers.append(nn.Flatten())
            features = sizes[-1] * math.prod(((size - 2) // 2 - 2) // 2 for size in shape[1:])
        else:
            layers.append(nn.Flatten())
            features = _units(width, recipe)
            for inputs in (shape.numel(), features, features):
                layers += [nn.Linear(inputs, features), _activation(features, recipe)]
        super().__init__(*layers, nn.Linear(features, len(stream.class_names)))
        for layer in self:
            if recipe.init == "glorot" and isinstance(layer, (nn.Conv2d, nn.Linear)):
                nn.init.xavier_uniform_(layer.weight)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor, task: Tensor | None = None) -> Tensor:
        return super().forward(x)


def _units(width: int, recipe: Recipe) -> int:
    return max(1, int(0.7 * width)) if recipe.activation == "kaf" else width


def _activation(units: int, recipe: Recipe) -> nn.Module:
    if recipe.activation == "relu":
        return nn.ReLU()
    return (
        KAF(units, 15, kernel="softplus", init=elu)
        if recipe.kaf_kernel == "softplus"
        else KAF(units)
    )
