"""The file suffixes that fedspan reads, and those that it knows and refuses."""

from pathlib import Path

from endpoint_functions.common.errors import FedspanError
from endpoint_functions.data.sources.files import child, suffix, walk

IMAGES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
HDF5 = (".h5", ".hdf5")
ARRAYS = (".npy", ".npz", ".pt", ".pth", *HDF5)
SPREADSHEETS = (".xlsx", ".xlsm")
TABLES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet", ".pq", *SPREADSHEETS)
MAYBE_TABLES = (".data", ".dat", ".test", ".txt")  # a table only when named; in a folder, a note
AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff")
TOKENS = (".bin", ".npy")

# Formats that people have and fedspan does not read, with what to turn them into.
REFUSED = {
    **dict.fromkeys((".dcm", ".dicom", ".ima"), ("DICOM", "16-bit PNG")),
    ".nii": ("NIfTI", ".npy"),
    **dict.fromkeys((".svs", ".ndpi"), ("a whole-slide image", "PNG tiles")),
    **dict.fromkeys((".heic", ".heif"), ("HEIF", "PNG or JPEG")),
    **dict.fromkeys((".xls", ".ods"), ("a spreadsheet", ".xlsx or CSV")),
    **dict.fromkeys((".m4a", ".aac", ".wma", ".amr", ".webm"), ("a sound format", "WAV or FLAC")),
    ".mat": ("a MATLAB file", ".npy"),
    **dict.fromkeys((".pkl", ".pickle"), ("a pickle", ".npz or Parquet")),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), ("an archive", "an unpacked folder")),
}


def refuse_format(file: str | Path) -> None:
    """Raise if this is a format that is known and not read."""
    if suffix(file) in REFUSED:
        name, instead = REFUSED[suffix(file)]
        raise FedspanError(
            f"{file} is {name}, which fedspan does not read. Convert it to {instead}, or give a "
            "function that returns a Dataset."
        )


def refuse_yolo(folder: Path) -> None:
    for top in (folder, child(folder, "train")):
        labels = child(top, "labels")
        if labels and child(top, "images") and suffix(next(walk(labels), "")) == ".txt":
            raise FedspanError(
                f"{folder} is in YOLO's layout, with images/ and a text file of boxes for each in "
                "labels/, which fedspan does not read. Convert the boxes to COCO's JSON or VOC's "
                'XML, and use objective="detection".'
            )
