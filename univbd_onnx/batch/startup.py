"""What makes a worker process quick to start and to run. A library may do none of this to its caller's process."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_TUNABLES = "GLIBC_TUNABLES"
_ALLOCATOR = {"mmap_threshold": 2**30, "trim_threshold": 2**30}
_COMPILER = "torch._dynamo"
_starting = threading.Lock()


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """In a process that is started within this, glibc does not map and zero fresh pages for every large tensor."""
    with _starting:
        own = os.environ.get(_TUNABLES)
        settings = [f"glibc.malloc.{name}={value}" for name, value in _ALLOCATOR.items()]
        os.environ[_TUNABLES] = ":".join(filter(None, [*settings, own]))  # the user's come last, and so they win
        try:
            yield
        finally:
            del os.environ[_TUNABLES]
            os.environ.update({} if own is None else {_TUNABLES: own})


def skip_needless_imports() -> None:
    """Keep torchvision and torch's compiler out of this process, which would take a second to import them.

    onnx2torch imports torchvision for two operators of object detectors, which no scan converts. torch imports its
    compiler only to mark some functions as not to be compiled. Any other use of it loads the real one.
    """
    for name in ("nms", "roialign"):
        sys.modules.setdefault(f"onnx2torch.node_converters.{name}", ModuleType(name))
    sys.modules.setdefault(_COMPILER, _DeferredCompiler(_COMPILER))


class _DeferredCompiler(ModuleType):
    __file__ = None  # `inspect` asks every module for this

    def disable(self, fn: Any = None, *settings: Any, **keywords: Any) -> Any:
        return fn or self.disable

    def __getattr__(self, name: str) -> Any:
        if sys.modules[_COMPILER] is self:
            del sys.modules[_COMPILER]
        return getattr(import_module(_COMPILER), name)
