"""The kind of a file, which its name tells."""

import mimetypes
from pathlib import Path

TEXTS = ".csv", ".tsv", ".txt"
WORKBOOKS = ".xlsx", ".xlsm"
PARQUET = ".parquet", ".pq"
TABLES = *TEXTS, *WORKBOOKS, *PARQUET, ".json"
# By medium, where None is numbers.
_READABLE = {
    None: (*TABLES, ".ts", ".npz"),
    "text": (*TEXTS, *WORKBOOKS, *PARQUET),
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    "sound": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
}
NAMES_OF_MEDIA = {None: "tables", "text": "texts", "images": "photos", "sound": "sounds"}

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
    **dict.fromkeys([".heic", ".heif"], "a photo that must be saved as JPEG"),
    **dict.fromkeys([".m4a", ".aac", ".wma"], "a sound that must be saved as WAV"),
    **dict.fromkeys(_READABLE["images"], "an image"),
    **dict.fromkeys(_READABLE["sound"], "a sound"),
}
_MEDIA = {"audio": "a sound", "image": "an image", "video": "a video"}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES or (not path.suffix and is_named_as_ucr(path))


def is_readable(path: Path, medium: str | None = None) -> bool:
    return path.suffix.lower() in _READABLE[medium] or (medium is None and is_table(path))


def is_named_as_ucr(path: Path) -> bool:
    return path.stem.endswith(("_TRAIN", "_TEST"))


def refusal_of(path: Path, medium: str | None = None) -> str:
    """What a file of another kind is, and what can be read instead."""
    suffix = path.suffix.lower()
    media = (mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
    unknown = f"a {suffix} file" if suffix else "a file with no suffix"
    kind = _OTHERS.get(suffix) or _MEDIA.get(media, unknown)
    return f"is {kind}; a model of {NAMES_OF_MEDIA[medium]} reads {', '.join(_READABLE[medium])}"
