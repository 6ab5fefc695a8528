"""The kind of a file, which its name tells."""

import mimetypes
from pathlib import Path

TEXTS = ".csv", ".tsv", ".txt"
WORKBOOKS = ".xlsx", ".xlsm"
PARQUET = ".parquet", ".pq"
TABLES = *TEXTS, *WORKBOOKS, *PARQUET, ".json"
READABLE = *TABLES, ".ts", ".npz"

_OTHERS = {
    ".arff": "an ARFF file",
    ".cbor": "a CBOR file, which Edge Impulse can export as JSON instead",
    ".h5": "an HDF5 file",
    ".hdf5": "an HDF5 file",
    ".mat": "a MATLAB file",
    ".npy": "a single NumPy array",
    ".pkl": "a pickle",
    ".pt": "a model or another file of torch",
    ".pdf": "a PDF document",
    **dict.fromkeys([".xls", ".xlsb", ".ods"], "a spreadsheet that must be saved as .xlsx"),
    **dict.fromkeys([".zip", ".tar", ".gz", ".tgz", ".7z"], "an archive that must be unpacked"),
    **dict.fromkeys([".wav", ".flac", ".ogg", ".mp3", ".m4a"], "a sound"),
}
_MEDIA = {"audio": "a sound", "image": "an image", "video": "a video"}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES or (not path.suffix and is_named_as_ucr(path))


def is_readable(path: Path) -> bool:
    return is_table(path) or path.suffix.lower() in READABLE


def is_named_as_ucr(path: Path) -> bool:
    return path.stem.endswith(("_TRAIN", "_TEST"))


def refusal_of(path: Path) -> str:
    """What a file of another kind is, and what can be read instead."""
    suffix = path.suffix.lower()
    media = (mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
    unknown = f"a {suffix} file" if suffix else "a file with no suffix"
    kind = _OTHERS.get(suffix) or _MEDIA.get(media, unknown)
    return f"is {kind}; fastcl reads .csv, .tsv, .txt, .xlsx, .parquet, .json, .ts and .npz"
