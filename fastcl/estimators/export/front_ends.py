"""What may stand before a classifier's features in an exported graph."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fastcl.analytic.features.cepstrum import Cepstrum


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """An encoder, which gives one embedding for each sample."""

    module: nn.Module
    inputs: Mapping[str, Tensor]  # an example of each
    free_axes: tuple[str, ...]  # the names of their first axes, which may have any size
    facts: Mapping[str, Any]  # on how to make them, for the metadata
    files: Mapping[str, str] = dataclasses.field(
        default_factory=dict
    )  # by suffix, to lie beside it


FrontEnd = Network | Cepstrum
