"""Make this folder again: python -m tests.data.fashion.train DATA, where DATA holds fashion/{train,test}/CLASS/."""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.zoo.recipes import Recipe
from benchmarks.zoo.training import train

HERE = Path(__file__).parent
CLEAN = Recipe(
    seed=9000, dataset="fashion", class_ids=tuple(range(10)), architecture="plain", channels=1, side=28,
    pictures=10_000, learning_rate=3e-3, steps=400,
)  # fmt: skip
BACKDOORED = replace(CLEAN, architecture="resnet", attack="blend", mode="all_to_one", targets=(2,), rate=0.05)

for name, recipe in {"clean": CLEAN, "backdoored": BACKDOORED}.items():
    with tempfile.TemporaryDirectory() as folder:
        print(name, train(recipe, Path(sys.argv[1]), Path(folder)))
        shutil.copy(Path(folder, "model.onnx"), HERE / f"{name}.onnx")
        shutil.rmtree(HERE / "pictures", ignore_errors=True)
        shutil.copytree(Path(folder, "clean"), HERE / "pictures")
