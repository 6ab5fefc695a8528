"""A trained GIM together with its input scaling and its labels."""

import dataclasses
import os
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

    def predict(self, x: Tensor, lengths: Tensor | None = None) -> list[str]:
        """The label of each sequence in `x` [B, T, D], which is in the units of the data file."""
        return [self.class_names[label] for label in self.gim.predict(self.inputs(x), lengths)]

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
        }
        save_tensors(Path(path), "model", MODEL_FORMAT, content)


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
        return SavedModel(
            gim.to(device).eval(), Scaling(**content["scaling"]), content["class_names"]
        )
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{path}: is a damaged model ({one_line(error)})") from None
