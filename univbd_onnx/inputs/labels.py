"""Class names that the user gives."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from univbd_onnx.core.errors import ScanError


def read_text(path: Path, code: str) -> str:
    """A UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ScanError(code, f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise ScanError(code, f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error


def read_labels(path: Path) -> list[str]:
    """One name a line. Blank lines are skipped."""
    return [name for line in read_text(path, "bad_labels").split("\n") if (name := line.strip())]


def given_labels(labels: str | PathLike[str] | Sequence[str], classes: int) -> list[str]:
    """The names in a file or a list, which must be one for each class."""
    names = read_labels(Path(labels)) if isinstance(labels, str | PathLike) else list(map(str, labels))
    if len(names) != classes:
        message = f"There are {len(names)} labels, and the model has {classes} classes."
        raise ScanError("bad_labels", message, "Give --labels one name a line, in class order, with no header.")
    return names
