"""One process that carries out many exports, so that the tests do not start a framework for each."""

import os
import subprocess
import sys
from pathlib import Path

from univbd_onnx.export.child import answer

DONE = "\nready for an export\n"


class Exporter(subprocess.Popen):
    """Runs a module that ends in `serve()`, and stands in for `process.run_child`."""

    def __init__(self, module, *arguments):
        env = os.environ | {"KERAS_BACKEND": "tensorflow", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "-1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([sys.executable, "-m", module, *arguments], cwd=Path(__file__).parents[1], env=env, **pipes)
        assert DONE[1:] in self.stdout

    def __call__(self, folder):
        print(Path.cwd(), folder, sep="\t", file=self.stdin, flush=True)
        assert DONE[1:] in self.stdout


def serve():
    print(end=DONE, flush=True)
    for line in sys.stdin:
        directory, folder = line.rstrip("\n").split("\t")
        os.chdir(directory)
        answer(Path(folder))
        print(end=DONE, flush=True)
    os._exit(0)


if __name__ == "__main__":
    serve()
