"""The files beside a model that a scan reads. Does not import torch."""

import re
from contextlib import suppress
from pathlib import Path

from univbd_onnx.core.errors import ScanError
from univbd_onnx.inputs.labels import read_text


def configurations(model: Path) -> list[Path]:
    """Hugging Face's and Triton's, the most trusted first. Their layouts may put them above the model."""
    folder = model.absolute().parent
    version = folder.parent if folder.suffix == ".onnx" else folder  # Triton keeps external weights in model.onnx/
    hub = [folder, folder.parent] if folder.name == "onnx" else [folder]
    triton = [folder, version.parent] if version.name.isdecimal() else [folder]
    places = dict.fromkeys(("processor_config.json", "preprocessor_config.json", "config.json"), hub)
    places["config.pbtxt"] = triton
    found = [[place / name for place in places[name] if (place / name).is_file()] for name in places]
    return [paths[0] for paths in found if paths]


def triton_text(configuration: Path) -> str:
    """Without its comments."""
    return re.sub(r"#.*", "", read_text(configuration, "bad_config"))


def triton_labels(configuration: Path) -> Path | None:
    """The file of class names that Triton's configuration points to."""
    found = re.search(r'\blabel_filename\s*:\s*"([^"/\\]+)"', triton_text(configuration))
    return path if found and (path := configuration.parent / found[1]).is_file() else None


def files_beside(model: Path) -> list[Path]:
    """All of the above."""
    paths = configurations(model)
    with suppress(ScanError):
        paths += filter(None, [triton_labels(path) for path in paths if path.suffix == ".pbtxt"])
    return paths
