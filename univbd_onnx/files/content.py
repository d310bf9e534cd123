"""What a file is, judged by its bytes. Neither onnx nor torch is imported."""

import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Format:
    """A kind of file that is not ONNX, with a pattern for its first bytes and the next step for its owner."""

    signature: bytes
    name: str
    hint: str
    conceals: bool = False  # any model at all may be inside it


EXPORT = "Export the model to ONNX with its own framework, and scan that file."
UNPACK = "Unpack it, and scan the files inside."
MODELSCAN = "modelscan checks a file for malicious code, which this tool does not."
PICKLE = (
    "A pickle can run code, so it is never opened. In the program that builds the model, run "
    '`torch.onnx.export(model.eval(), (torch.rand(1, 3, 224, 224),), "model.onnx")` with your picture size, '
    f"and scan that file. {MODELSCAN}"
)
HDF5 = f'If you trust it, run `keras.saving.load_model(PATH).save("model.keras")`, and scan that file. {MODELSCAN}'
SAFETENSORS = (
    "To be scanned it must be named model.safetensors, and lie beside the config.json of a timm or transformers "
    "image classifier. Otherwise export the model to ONNX, and scan that file."
)
LFS_POINTER = Format(rb"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with `git lfs pull`.", True)
TFLITE = Format(rb"....TFL3", "a TFLite model", "Give it a name that ends in .tflite.")
WEB_PAGE = Format(rb"<", "a web page or XML", "Download it again, from the link to the raw file.")
_FORMATS = [
    LFS_POINTER,
    Format(rb"PK\x03\x04.{26}[^\0]*?/data\.pkl", "a PyTorch checkpoint", PICKLE, True),
    Format(
        rb"PK\x03\x04",
        "a zip archive, such as a PyTorch checkpoint or a Keras model",
        f"{UNPACK} A Keras model needs a name that ends in .keras.",
        True,
    ),
    Format(rb"\x1f\x8b\x08", "a gzip archive", UNPACK, True),
    Format(
        rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!|.{257}ustar", "an archive", UNPACK, True
    ),
    Format(rb"\x80([\x02\x03][c\x8a}\]]|[\x04\x05]\x95)", "a Python pickle, such as a PyTorch checkpoint", PICKLE),
    Format(rb"\x89HDF", "an HDF5 file, such as a Keras model", HDF5),
    TFLITE,
    Format(rb"....ORTM", "in onnxruntime's own .ort format", "Scan the .onnx file that it was made from."),
    Format(rb'....\x00{4}\{"', "a safetensors file", SAFETENSORS),
    Format(rb"[fp]trt", "a TensorRT engine", "Scan the .onnx file that it was made from."),
    Format(rb"GGUF", "a GGUF file", EXPORT),
    WEB_PAGE,
]
HEAD = 512  # bytes, which hold any signature

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_IR_VERSION, _GRAPH, _NODE, _OP_TYPE = (1, _VARINT), (7, _DELIMITED), (1, _DELIMITED), (4, _DELIMITED)
_MOST_FIELDS = 100_000
_NUMBER = re.compile(rb"[\x80-\xff]{0,9}[\x00-\x7f]")


def format_of(head: bytes) -> Format | None:
    """The format that begins with these bytes, if it is a known one other than ONNX."""
    return next((each for each in _FORMATS if re.match(each.signature, head, re.DOTALL)), None)


def is_onnx(path: Path) -> bool:
    """Whether a file has an IR version and a graph with an operator. No weights are read, and it may be cut short."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = list(_fields(data, 0, len(data)))
        return any(tag == _IR_VERSION for tag, _ in model) and any(
            re.fullmatch(rb"[A-Za-z_][\w.:]*", data[start:end])
            for graph in (span for tag, span in model if tag == _GRAPH)
            for node in (span for tag, span in _fields(data, *graph) if tag == _NODE)
            for start, end in (span for tag, span in _fields(data, *node) if tag == _OP_TYPE)
        )


def _fields(data: mmap.mmap, start: int, end: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The number and wire type of each field in a protobuf message, with its span, until the bytes make no sense."""
    for _ in range(_MOST_FIELDS):
        tag, start = _varint(data, start, end)
        number, wire = divmod(tag, 8)
        if not number or wire not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
            return
        size = _FIXED_SIZES.get(wire, 0)
        if not size:
            value, start = _varint(data, start, end)
            size = value if wire == _DELIMITED else 0
        yield (number, wire), (start, min(start + size, end))
        start = min(start + size, end)


def _varint(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    """A number and the position after it. Where there is none, it is zero at the end of the message."""
    if not (found := _NUMBER.match(data[start : min(start + 10, end)])):
        return 0, end
    return sum((byte & 127) << (7 * place) for place, byte in enumerate(found[0])), start + found.end()
