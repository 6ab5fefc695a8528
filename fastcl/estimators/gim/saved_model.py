"""A trained GIM together with its input scaling and its labels."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcl._errors import one_line
from fastcl.data import DataError, Scaling
from fastcl.data.storage import load_tensors, save_tensors
from fastcl.estimators.gim.linear_memory import settle_memories
from fastcl.nn import GIM
from fastcl.nn.gim import without_idle_arguments

MODEL_FORMAT = 3


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A GIM from `fastcl run`, as `load_model` returns it.

    Attributes:
        gim: The trained model.
        scaling: From the units of the data file to those of the model.
        class_names: The user's label for each of the GIM's.
        longest: The steps of the longest training sequence, where that is known.

    Example:
        >>> import tempfile
        >>> from fastcl.experiments import run_experiment
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     results = run_experiment("digits", "gim-lmn", tasks=1, steps=5, out=folder)
        ...     model = load_model(f"{folder}/model-gim-lmn-seed0.pt")
        >>> model.predict(torch.rand(1, 8, 8))[0] in model.class_names
        True
    """

    gim: GIM
    scaling: Scaling
    class_names: list[str]
    longest: int | None = None

    def predict(self, x: Tensor, lengths: Tensor | None = None) -> list[str]:
        """Gives the label of each sequence, as the data file spells it.

        Args:
            x: Sequences `[B, T, D]`, in the units of the data file.
            lengths: The number of steps of each, `[B]`, if they are padded.
        """
        labels = self.gim.predict(self.inputs(x), lengths)
        steps = torch.full((len(x),), x.shape[1]) if lengths is None else lengths
        if warning := warning_of_lengths(steps, self.longest):
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return [self.class_names[label] for label in labels]

    def inputs(self, x: Tensor) -> Tensor:
        """Gives sequences as the GIM reads them: scaled, and on its device.

        Args:
            x: Sequences `[B, T, D]`, in the units of the data file.
        """
        features = self.gim.experts.input_size
        if x.ndim != 3 or x.shape[2] != features:
            raise ValueError(f"x must have shape [B, T, {features}], got {list(x.shape)}")
        return self.scaling(x).to(self.gim.classes.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load_model`, whole or not at all.

        Args:
            path: The file to write or to replace.
        """
        gim = copy.deepcopy(self.gim)
        settle_memories(gim)
        content = {
            "arguments": gim.arguments(),
            "state": gim.state_dict(),
            "scaling": dataclasses.asdict(self.scaling),
            "class_names": self.class_names,
            "longest": self.longest,
        }
        save_tensors(Path(path), "model", MODEL_FORMAT, content)


def warning_of_lengths(lengths: Tensor, longest: int | None) -> str:
    """A model stays finite on any length, but is right only near those that it has learned."""
    count = int((lengths.numpy(force=True) > 2 * longest).sum()) if longest else 0
    if not count:
        return ""
    return (
        f"{count:,} sequences are over twice as long as the longest in training, which had "
        f"{longest:,} steps; their labels are unreliable, so cut them to that length"
    )


def load_model(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> SavedModel:
    """Opens a GIM that a run has saved.

    Args:
        path: A `model-*.pt`, or the folder of a run that saved just one.
        device: Where it is to predict.
    """
    file = model_file(Path(path))
    content = load_tensors(file, "model", MODEL_FORMAT, classifier=None)
    if content["kind"] != "model":
        raise DataError(f"{file}: is a classifier; open it with fastcl.estimators.load")
    return saved_model_of(content, file, device)


def model_file(path: Path) -> Path:
    """A run's folder stands for its one GIM, or with none, for its one analytic classifier."""
    if not path.is_dir():
        return path
    every = sorted(path.glob("model-*.pt"))
    found = [file for file in every if not file.name.startswith("model-analytic-")] or every
    if len(found) != 1:
        names = ", ".join(file.name for file in every) or "none: only GIM and analytic save one"
        raise DataError(f"{path}: name one model; it holds {names}")
    return found[0]


def saved_model_of(
    content: Mapping[str, Any], path: Path, device: str | torch.device
) -> SavedModel:
    try:
        gim = GIM(**without_idle_arguments(content["arguments"]))
        gim.load_state_dict(content["state"])
        if max(gim.classes.tolist(), default=0) + 1 != len(content["class_names"]):
            raise ValueError("its classes and its labels differ in number")
        scaling = Scaling(**content["scaling"])
        return SavedModel(
            gim.to(device).eval(), scaling, content["class_names"], content.get("longest")
        )
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{path}: is a damaged model ({one_line(error)})") from None
