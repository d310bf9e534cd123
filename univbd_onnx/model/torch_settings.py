"""The torch settings that a scan runs under, whatever the calling program has chosen."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import backends

_lock, _scans, _undo = threading.Lock(), list[object](), ExitStack()


@contextmanager
def standard_settings() -> Iterator[None]:
    """Compute in plain, repeatable float32, and give the caller's settings back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(_process_settings())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.callback(torch.set_autocast_enabled, device, True)
            torch.set_autocast_enabled(device, False)
        if torch.get_default_device().type != "cpu":  # naming a device slows every call, so only where it is needed
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def _process_settings() -> Iterator[None]:
    """All threads share these settings, so the first scan to start sets them and the last to end restores them."""
    try:
        with _lock:
            _scans.append(None)
            if len(_scans) == 1:
                _apply(_undo)
        yield
    finally:
        with _lock:
            _scans.pop()
            if not _scans:
                _undo.close()


def _apply(undo: ExitStack) -> None:
    def change(owner: Any, name: str, value: object) -> None:
        if (before := getattr(owner, name)) != value:
            undo.callback(setattr, owner, name, before)
            setattr(owner, name, value)

    # TF32 or bfloat16 would fail the cross-check. A precision that is not set reads as its parent's. Parents come
    # first here, so one that still differs was set by the caller, and restoring it does not cut it off from its parent.
    cudnn: Any = backends.cudnn  # both modules replace themselves with objects that have no declared type
    mkldnn: Any = backends.mkldnn
    for owner in (backends, cudnn, cudnn.conv, backends.cuda.matmul, mkldnn, mkldnn.conv, mkldnn.matmul):
        change(owner, "fp32_precision", "ieee")
    # cuDNN's own choice of kernels would change the numbers between runs.
    for name, value in {"enabled": True, "benchmark": False, "deterministic": True}.items():
        change(cudnn, name, value)

    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    undo.enter_context(torch.autograd.set_detect_anomaly(False))  # a NaN gradient is a verdict, and not a crash
    if torch.are_deterministic_algorithms_enabled():  # some backward passes on a GPU would raise
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
        torch.use_deterministic_algorithms(False)
