"""The signals. Each file defines some kinds of change that a trigger could be, and lists them as `SIGNALS`."""

from univbd_onnx.detect.signals import edits, patch, patterns, tone
from univbd_onnx.detect.signals.signal import Signal

SIGNALS: dict[str, Signal] = {signal.name: signal for file in (patch, patterns, tone, edits) for signal in file.SIGNALS}
