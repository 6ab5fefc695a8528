"""Finds an encoder's folder, and fetches it from the Hugging Face Hub if need be."""

from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from fastcl._errors import one_line
from fastcl._progress import QUIET_SECONDS
from fastcl.data import DataError

# Settings, vocabularies and weights. Neither code nor a pickle is ever fetched.
_WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
_OF_OTHER_RUNTIMES = ["onnx/*", "openvino/*"]


class Found(NamedTuple):
    folder: Path
    name: str  # that finds it again from any working directory
    commit: str | None  # on the Hub


def found(name: str, commit: str | None) -> Found:
    """`name` is a folder, or a name on the Hub. A `commit` comes before any `@revision` in it."""
    from huggingface_hub import snapshot_download

    if (folder := Path(name).expanduser()).is_dir():
        return Found(folder, str(folder.absolute()), None)
    repository, _, revision = name.partition("@")
    if folder.is_absolute() or name.startswith("."):
        raise DataError(
            f"the encoder's folder {name} is not there; name a copy with encoder= or --encoder"
        )
    revision = commit or revision or "main"
    try:
        snapshot: Any = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=_WANTED,
            ignore_patterns=_OF_OTHER_RUNTIMES,
            tqdm_class=_LateBar,
        )
    except Exception as error:  # Each HTTP library has errors of its own.
        raise DataError(
            f"the encoder {repository} is no folder here, and could not be fetched. Where the "
            f"Hugging Face Hub can be reached, run `hf download {repository} --revision {revision} "
            "--local-dir FOLDER`. Copy FOLDER anywhere on this machine, and name it with encoder= "
            f"or --encoder. The cause: {one_line(error)}"
        ) from None
    return Found(Path(snapshot), name, Path(snapshot).name)


class _LateBar(tqdm):  # type: ignore[misc]
    """What is in the cache already shows no bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": QUIET_SECONDS})

    def display(self, *args: Any, **options: Any) -> None:
        if self.format_dict["elapsed"] > QUIET_SECONDS:
            super().display(*args, **options)
