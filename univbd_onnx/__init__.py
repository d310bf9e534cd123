"""Tell whether an ONNX image classifier has a backdoor. Importing this package does not import torch."""

from univbd_onnx.api import inspect, repair, scan, trace
from univbd_onnx.core.results import ClassResult, ScanResult, Verdict

__version__ = "0.4.0"
__all__ = ["ClassResult", "ScanResult", "Verdict", "inspect", "repair", "scan", "trace"]
