"""A folder of training files, read in batches and kept as points."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import PurePosixPath

import torch
from torch import Tensor

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import TrainingFiles
from univbd_onnx.detect.training import judging
from univbd_onnx.detect.training.groups import LEAST_FILES, GroupSearch, remoteness
from univbd_onnx.detect.training.judging import Examined
from univbd_onnx.detect.training.points import Describer, Points, Reduction
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import decode_all
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.search.ascent import Meter

_BATCH = 64
_MOST_ADDED = 100  # of the files beyond the sample, the most remote join the search for groups


class Survey:
    """Starts with a random sample of the folder, which is all that a scan reads."""

    def __init__(self, classifier: Classifier, pictures: Tensor, options: Options, meter: Meter) -> None:
        assert options.data is not None
        self.folder = folder = Folder.of_training(options.data)
        self._describer, self._shape, self._meter = (
            Describer(classifier, pictures, options.seed),
            classifier.shape,
            meter,
        )
        self.names, self.skipped = list[str](), 0
        parts = list(self._read(folder.scanned.names))
        if len(self.names) < 2 * LEAST_FILES:
            message = f"Only {len(self.names)} of the training files in {folder.root} can be read."
            raise ScanError("bad_data", message, f"Give --data a folder of at least {2 * LEAST_FILES} pictures.")
        self._reduce = Reduction(Points.joined([*parts, self._describer.clean]))
        sample, clean = Points.joined(list(map(self._reduce, parts))), self._reduce(self._describer.clean)
        self._classes = _subfolder_classes(self.names, sample.predicted.tolist())
        self._search = GroupSearch(sample, self._labels(self.names, sample), clean)

    @property
    def facts(self) -> TrainingFiles:
        """What has been read so far."""
        return TrainingFiles(str(self.folder.root), len(self.names), self.skipped, self.folder.listed)

    def examine(self) -> list[Examined]:
        """The sample's clearest groups."""
        return judging.examine(self._search, self._describer.baseline, self.pixels)

    def trace(self, targets: Sequence[int]) -> Tensor:
        """Read the rest of these classes' files, and give a score for each of `names`."""
        sample, sampled = self._search, len(self.names)
        beyond = self.folder.names[len(self.folder.scanned.names) :]
        rest = [name for name in beyond if self._classes.get(_subfolder(name), targets[0]) in targets]
        self._meter.planned += len(rest)
        files = Points.joined([sample.files, *map(self._reduce, self._read(rest))])
        labels = self._labels(self.names, files)
        further = torch.isin(labels, torch.tensor(targets)).nonzero()[:, 0]
        further = further[further >= sampled]
        added = further[remoteness(files[further], sample.clean).argsort(descending=True)[:_MOST_ADDED]]
        chosen = torch.cat([torch.arange(sampled), added])
        search, baseline = GroupSearch(files[chosen], labels[chosen], sample.clean), self._describer.baseline
        examined = judging.examine(search, baseline, lambda each: self.pixels(chosen[each]), targets)
        scores = judging.suspicion(examined, labels, files)
        return scores.index_copy(0, chosen, judging.suspicion(examined, search.labels))

    def pixels(self, indices: Tensor) -> Tensor:
        """The pixels of some of the files in `names`."""
        chosen = tuple(self.names[index] for index in indices.tolist())
        return decode_all(replace(self.folder, names=chosen), self._shape, len(chosen)).pixels

    def _read(self, names: Sequence[str]) -> Iterator[Points]:
        for first in range(0, len(names), _BATCH):
            batch = tuple(names[first : first + _BATCH])
            pictures = decode_all(replace(self.folder, names=batch), self._shape, len(batch))
            self.names += compress(batch, (name not in pictures.skipped for name in batch))
            self.skipped += len(pictures.skipped)
            if len(pictures.pixels):
                yield self._describer(pictures.pixels)
            self._meter.report(len(batch))

    def _labels(self, names: Sequence[str], points: Points) -> Tensor:
        """The class of each file's subfolder or, failing that, the one that the model gives it."""
        return torch.tensor(list(map(self._classes.get, map(_subfolder, names), points.predicted.tolist())))


def _subfolder(name: str) -> str:
    return PurePosixPath(name).parent.name


def _subfolder_classes(names: Sequence[str], predicted: Sequence[int]) -> dict[str, int]:
    """The class that the model gives most of each subfolder's files. Empty if the subfolders are not classes."""
    votes = Counter(zip(map(_subfolder, names), predicted, strict=True))
    classes = {subfolder: index for (subfolder, index), _ in reversed(votes.most_common()) if subfolder}
    loose = sum(count for (subfolder, _), count in votes.items() if not subfolder)
    agreeing, by_chance = loose + sum(votes[pair] for pair in classes.items()), max(Counter(predicted).values())
    return classes if agreeing - by_chance > (len(names) - by_chance) / 2 else {}
