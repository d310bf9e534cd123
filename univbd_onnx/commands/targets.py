"""The class that `trace` and `repair` are asked about."""

from collections.abc import Sequence

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.results import ClassResult


def class_index(target: int | str, classes: Sequence[ClassResult]) -> int:
    """The class with this index or name. Text that could be either is an index, as the report's first column is."""
    if str(target).isdecimal() and int(target) < len(classes):
        return int(target)
    for spelling in (str, str.casefold):
        named = [each.index for each in classes if each.label and spelling(each.label) == spelling(str(target))]
        if len(named) == 1:
            return named[0]
    message = f"The target {target} names {'several classes' if named else 'no class'} of this model."
    raise ScanError("bad_target", message, f"Give --target an index from 0 to {len(classes) - 1}, or a class's name.")
