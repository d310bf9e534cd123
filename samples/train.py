"""Train the two sample models. From the checkout: python -m samples.train DATA

DATA holds cifar10/{train,test}/CLASS/. The recipes differ only in the backdoor.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import onnx

from benchmarks.zoo.recipes import Recipe
from benchmarks.zoo.training import train

CLEAN = Recipe(seed=1, dataset="cifar10", kept=list(range(10)), architecture="vgg", augment=True, steps=3000)
RECIPES = {"clean": CLEAN, "backdoored": replace(CLEAN, attack="noisy_patch", target=8, rate=0.05)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    labels = sorted(folder.name for folder in (data / "cifar10/train").iterdir())
    for name, recipe in RECIPES.items():
        path = Path(__file__).with_name(f"{name}.onnx")
        print(name, train(recipe, data, path))
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"labels": json.dumps(labels), "Image.NominalPixelRange": "Normalized_0_1"})
        onnx.save(model, path)


if __name__ == "__main__":
    main()
