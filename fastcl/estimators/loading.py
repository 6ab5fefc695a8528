"""Opens a stored classifier of any kind."""

import os
from pathlib import Path
from typing import Any

from fastcl._errors import one_line
from fastcl.data import DataError
from fastcl.data.storage import load_tensors
from fastcl.estimators._host import working_on_cpu
from fastcl.estimators.classifiers import FeatureClassifier, SequenceClassifier, of_saved_model
from fastcl.estimators.gim.saved_model import MODEL_FORMAT, model_file, saved_model_of
from fastcl.estimators.media.encoding import EncodingClassifier, Location
from fastcl.estimators.media.images import ImageClassifier
from fastcl.estimators.media.sound import SoundClassifier
from fastcl.estimators.media.text import TextClassifier
from fastcl.estimators.storable import CLASSIFIER_FORMAT

_CLASSES = SequenceClassifier, FeatureClassifier, TextClassifier, ImageClassifier, SoundClassifier


@working_on_cpu()
def load(
    path: str | os.PathLike[str],
    *,
    encoder: Location | None = None,
    device: str | None = None,
    lazily: bool = False,
) -> Any:
    """Opens what `save`, `fastcl learn` or `fastcl run` wrote. No code in the file can run.

    Args:
        path: The file, or the folder of a run that saved one model.
        encoder: For texts and photos, a copy of the model's encoder. One that differs is refused.
        device: Where that encoder runs. By default that is a GPU, if there is one.
        lazily: Whether to leave the encoder unopened until a sample needs it. To merge, rename or
            describe a model needs none.
    """
    classifier = _stored_at(model_file(Path(path)))
    given = {"encoder": encoder, "device": device}
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(classifier, EncodingClassifier):
        classifier.set_params(**given)
        if not lazily:
            classifier._encoder(classifier.encoder_)
    elif given:
        raise DataError(f"{path}: has no encoder, so {' and '.join(given)} cannot apply")
    return classifier


def _stored_at(file: Path) -> Any:
    content = load_tensors(file, "model", MODEL_FORMAT, classifier=CLASSIFIER_FORMAT)
    if content["kind"] == "model":
        return of_saved_model(saved_model_of(content, file, "cpu"))
    try:
        classes: Any = {cls.__name__: cls for cls in _CLASSES}
        return classes[content["class"]]._from_state(content)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{file}: is a damaged model ({one_line(error)})") from None
