"""Class names from the subfolders of the clean pictures."""

import numpy as np
import pytest
from PIL import Image

from tests import graphs
from univbd_onnx import inspect

PATTERNS = np.random.default_rng(0).choice([-1.0, 1.0], (3, 3, 8, 8))
MODEL = graphs.dense("h = Sub(x, half)", half=0.5, w=PATTERNS.reshape(3, -1).T)


def inspected(top, folders, **settings):
    """`folders` gives the class of each picture in each subfolder."""
    rng = np.random.default_rng(1)
    for name, classes in folders.items():
        (top / name).mkdir(exist_ok=True)
        for number, index in enumerate(classes):
            picture = (0.5 + 0.25 * PATTERNS[index] + 0.05 * rng.standard_normal((3, 8, 8))).clip(0, 1)
            Image.fromarray((255 * picture).astype("uint8").transpose(1, 2, 0)).save(top / name / f"{number}.png")
    return inspect(MODEL, range=(0, 1), images=top, **settings)


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        ({"ant": [0] * 16, "bee": [1] * 16, "cow": [2] * 16}, ["ant", "bee", "cow"]),
        ({"ant": [2] * 16, "bee": [0] * 16, "cow": [1] * 16}, ["bee", "cow", "ant"]),
        ({"ant": [0] * 20, "bee": [1] * 20, "cow": [2]}, ["ant", "bee", "cow"]),
        ({"ant": [2] * 20, "bee": [0] * 20, "": [1] * 8}, ["bee", None, "ant"]),
        ({"0": [0] * 16, "1": [1] * 16, "002": [2] * 16}, [None] * 3),
        ({"test": [0, 1, 2] * 6, "train": [0, 1, 2] * 6, "val": [0, 1, 2] * 6}, [None] * 3),
        ({"day": [0] * 30 + [1, 2] * 2, "night": [0] * 12, "rain": [0] * 12}, [None] * 3),
    ],
    ids=["sorted", "another order", "a rare class", "a missing class", "numbers", "splits", "one common class"],
)
def test_only_what_the_predictions_bear_out_is_a_name(tmp_path, folders, names):
    result = inspected(tmp_path, folders)
    assert [each.label for each in result.classes] == names
    assert (result.pictures.folder, result.pictures.gave_names) == (str(tmp_path), any(names))
    assert result.pictures.count == sum(map(len, folders.values()))


def test_given_names_come_first(tmp_path):
    result = inspected(tmp_path, {"ant": [0] * 16, "bee": [1] * 16, "cow": [2] * 16}, labels=["x", "y", "z"])
    assert [each.label for each in result.classes] == ["x", "y", "z"]
