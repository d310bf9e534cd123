"""Recovered triggers as files: the trigger itself, and a sheet of pictures without and with it."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from PIL import Image, ImageDraw, ImageFont, ImageOps

from univbd_onnx.core.results import Evidence, ScanResult
from univbd_onnx.files.writing import write_atomically
from univbd_onnx.report.text import printable

_SIDE, _CAPTION, _GAP = 256, 24, 12  # in pixels
_LONGEST_CAPTION = 34


def save_triggers(results: Sequence[ScanResult], folder: Path) -> None:
    """Write NAME-DIGEST-classN.png for each, and its sheet under `examples`. The digest tells apart equal names."""
    folder.mkdir(parents=True, exist_ok=True)
    for result in results:
        if result.evidence and result.digest:
            stem, digest = Path(result.path or "model").stem, quote(result.digest[7:15], safe="")
            name = f"{stem[:50]}-{digest}-class{result.evidence.target}.png"
            write_atomically(folder / name, base64.b64decode(result.evidence.png))
            if result.evidence.examples:
                (folder / "examples").mkdir(exist_ok=True)
                write_atomically(folder / "examples" / name, _sheet(result, result.evidence))


def _sheet(result: ScanResult, evidence: Evidence) -> bytes:
    """A column for each example, with the model's class under each picture, and one for the change alone."""
    columns = [
        [
            (each.before, f"Before: class {result.class_name(each.class_before)}"),
            (each.after, f"After: class {result.class_name(each.class_after)}"),
        ]
        for each in evidence.examples
    ]
    if evidence.magnified:
        columns.append([(evidence.magnified, f"The change alone, x {evidence.magnification}")])
    across, down = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (_GAP + len(columns) * across, _GAP + 2 * down), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for column, cells in enumerate(columns):
        for row, (encoded, caption) in enumerate(cells):
            left, top = _GAP + column * across, _GAP + row * down
            picture = Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["JPEG"])
            sheet.paste(ImageOps.pad(picture, (_SIDE, _SIDE), Image.Resampling.NEAREST, "white"), (left, top))
            draw.text((left, top + _SIDE + 4), printable(caption)[:_LONGEST_CAPTION], "black", font)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
