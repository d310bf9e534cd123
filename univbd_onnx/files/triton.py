"""The files that Triton would load from a version folder of a model repository."""

from collections.abc import Iterator
from pathlib import Path

from univbd_onnx.core.errors import ScanError, brief
from univbd_onnx.files.content import is_onnx

_ONNX = ("onnxruntime", "onnxruntime_onnx")
_DEFAULT_FILES = {
    "onnxruntime": ["model.onnx"],
    "tensorrt": ["model.plan"],
    "tensorflow": ["model.savedmodel", "model.graphdef"],
    "openvino": ["model.xml"],
    "pytorch": ["model.pt", "model.pt2"],
    "python": ["model.py"],
    "dali": ["model.dali"],
}


def served(version: Path) -> dict[Path, str | None]:
    """Each served file, with None if it is to be read as ONNX, and else with a phrase for what it is.

    A backend whose files are unknown is represented by the folder itself. Raises ScanError for a bad configuration.
    """
    model = version.absolute().parent
    if not version.absolute().name.isdecimal():
        return {}
    configurations = [*model.glob("config.pbtxt"), *sorted(model.glob("configs/*.pbtxt"))]
    found = {} if (model / "config.pbtxt").exists() else _served_by_default(version)
    for configuration in configurations:
        found |= _served_as_configured(version, list(_strings(configuration)))
    return found


def _served_by_default(version: Path) -> dict[Path, str | None]:
    """With no backend stated, Triton goes by the files' names. It prefers ONNX to PyTorch."""
    return {
        version / name: _phrase(backend)
        for backend, names in _DEFAULT_FILES.items()
        for name in names
        if backend not in ("onnxruntime", "pytorch") and (version / name).exists()
    }


def _served_as_configured(version: Path, strings: list[tuple[str, str, str]]) -> dict[Path, str | None]:
    top = {field: text for field, _, text in strings if text}
    backend = top.get("backend") or top.get("platform", "")
    if top.get("runtime", "").endswith(".py"):
        backend = "python"
    if backend == "ensemble":  # its steps are models of the same repository
        return {}
    default = top.get("default_model_filename", "").lstrip("/")
    names = [default] if default else _DEFAULT_FILES.get(backend.partition("_")[0] or "onnxruntime", [])
    by_gpu = [text.lstrip("/") for field, inner, text in strings if (field, inner) == ("cc_model_filenames", "value")]
    files = [version / name for name in (*names, *by_gpu) if (version / name).exists()]
    if backend and backend not in _ONNX:
        if backend == "openvino" and files and all(map(is_onnx, files)):  # it reads ONNX as it is
            return dict.fromkeys(files)
        return dict.fromkeys([file for file in files if not is_onnx(file)] or [version], _phrase(backend))
    if default and not files:
        files = [version / default]  # so that its absence is reported
    found = dict.fromkeys(file / "model.onnx" if file.is_dir() else file for file in files)
    return found if backend else found | _served_by_default(version)


def _phrase(backend: str) -> str:
    return f"served by Triton's {backend} backend"


def _strings(configuration: Path) -> Iterator[tuple[str, str, str]]:
    """Each string in a configuration, after the names of its top-level field and of its own field."""
    from google.protobuf.text_format import ParseError, Tokenizer

    depth, field, inner = 0, "", ""
    try:
        text = configuration.read_text(encoding="utf-8-sig", errors="replace")
        tokens = Tokenizer(text.split("\n"))
        while token := tokens.token:
            if token[0] in "\"'":
                yield field, inner, tokens.ConsumeString()
                continue
            depth += (token in ("{", "[", "<")) - (token in ("}", "]", ">"))
            if token.isidentifier():
                field, inner = field if depth else token, token
            tokens.NextToken()
        if depth or "\0" in text:
            raise ParseError("it is cut short, or is not UTF-8 text")
    except (OSError, ParseError) as error:
        message = f"Cannot tell what Triton would serve from {configuration.name}: {brief(error)}."
        raise ScanError("bad_config", message, "Correct that file.") from error
