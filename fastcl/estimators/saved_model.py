"""A trained GIM together with its input scaling and its labels."""

import dataclasses
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor

from fastcl.data import DataError, Scaling
from fastcl.data._files import one_line
from fastcl.data.storage import load_tensors, save_tensors
from fastcl.nn import GIM

MODEL_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class SavedModel:
    gim: GIM
    scaling: Scaling
    class_names: list[str]  # The user's label for each of the GIM's.
    longest: int | None = None  # The steps of the longest training sequence, where that is known.

    def predict(self, x: Tensor, lengths: Tensor | None = None) -> list[str]:
        """The label of each sequence in `x` [B, T, D], which is in the units of the data file."""
        labels = self.gim.predict(self.inputs(x), lengths)
        steps = torch.full((len(x),), x.shape[1]) if lengths is None else lengths
        if doubt := doubt_of_lengths(steps, self.longest):
            warnings.warn(doubt, RuntimeWarning, stacklevel=2)
        return [self.class_names[label] for label in labels]

    def inputs(self, x: Tensor) -> Tensor:
        """`x` as the GIM reads it: scaled, and on its device."""
        features = self.gim.experts.input_size
        if x.ndim != 3 or x.shape[2] != features:
            raise ValueError(f"x must have shape [B, T, {features}], got {list(x.shape)}")
        return self.scaling(x).to(self.gim.classes.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        content = {
            "arguments": self.gim.arguments(),
            "state": self.gim.state_dict(),
            "scaling": dataclasses.asdict(self.scaling),
            "class_names": self.class_names,
            "longest": self.longest,
        }
        save_tensors(Path(path), "model", MODEL_FORMAT, content)


def doubt_of_lengths(lengths: Tensor, longest: int | None) -> str:
    """A model stays finite on any length, but is right only near those that it has learned."""
    count = int((lengths > 2 * longest).sum()) if longest else 0
    if not count:
        return ""
    return (
        f"{count:,} sequences are over twice as long as the longest in training, which had "
        f"{longest:,} steps; their labels are unreliable, so cut them to that length"
    )


def load_model(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> SavedModel:
    """Reads a `model-*.pt`, given the file or the folder of a run that saved just one."""
    path = Path(path)
    if path.is_dir():
        found = sorted(path.glob("model-*.pt"))
        if len(found) != 1:
            names = ", ".join(model.name for model in found) or "none: only GIM runs save one"
            raise DataError(f"{path}: name one model; it holds {names}")
        path = found[0]
    content = load_tensors(path, "model", MODEL_FORMAT)
    try:
        gim = GIM(**content["arguments"])
        gim.load_state_dict(content["state"])
        if max(gim.classes.tolist(), default=0) + 1 != len(content["class_names"]):
            raise ValueError("its classes and its labels differ in number")
        scaling = Scaling(**content["scaling"])
        return SavedModel(
            gim.to(device).eval(), scaling, content["class_names"], content.get("longest")
        )
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{path}: is a damaged model ({one_line(error)})") from None
