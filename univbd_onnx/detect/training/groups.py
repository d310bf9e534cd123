"""Finding groups of one class's files that share a direction in which no trusted picture lies."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.training.points import Points

LEAST_FILES = 8  # in a class that is searched
_GROUPS, _ROUNDS = 2, 5  # in each class, and for each group
_CANDIDATES, _SEED, _LEAST_MEMBERS = 200, 6, 4
_ODD = 0.2  # the share of files that are too far from the clean pictures to be trusted as honest
_RIDGE = 0.05


@dataclass(frozen=True)
class Group:
    """Positions are along the group's direction, in standard deviations of the honest files from their mean."""

    target: int
    members: Tensor  # (N,), true for its files
    direction: Tensor  # (D + 1,), with the offset last
    positions: Tensor  # (N,) of all files; that of a member leaves out its own part in the direction
    clean_positions: Tensor
    typical: float  # the members' median position
    floor: float  # the position that trusted pictures hardly ever pass

    @property
    def cut_off(self) -> float:
        """The position above which a file of the class is likely to belong to the group."""
        return max(self.floor, 0.15 * self.typical, 3.5)

    def positions_of(self, points: Points) -> Tensor:
        """The positions of further files."""
        return _with_ones(points.layers) @ self.direction


def remoteness(files: Points, clean: Points) -> Tensor:
    """Each file's distance from the nearest clean pictures. Two count, in case one is a copy of the file."""
    return torch.cdist(files.layers, clean.layers).topk(2, largest=False).values.mean(1)


def whitener(covariance: Tensor) -> Tensor:
    """The matrix that gives vectors (N, D) of this covariance, with a small ridge, the identity in its place."""
    identity = torch.eye(len(covariance))
    factor = torch.linalg.cholesky(covariance + (_RIDGE * covariance.diag().mean() + 1e-12) * identity)
    whitening: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False).T
    return whitening


class GroupSearch:
    """Files with their classes (N,), beside the clean pictures."""

    def __init__(self, files: Points, labels: Tensor, clean: Points) -> None:
        self.files, self.labels, self.clean = files, labels, clean
        self.remoteness = remoteness(files, clean)
        self._odd = self.remoteness > self.remoteness.quantile(1 - _ODD)
        self._files, self._clean = _with_ones(files.layers), _with_ones(clean.layers)
        self._moments = self._files.T @ self._files + self._clean.T @ self._clean

    def oddest_classes(self) -> list[int]:
        """The classes that have enough files, starting with the one whose farthest files are farthest."""
        classes = (self.labels.bincount() >= LEAST_FILES).nonzero()[:, 0].tolist()
        return sorted(classes, key=lambda each: -self.remoteness[self.labels == each].topk(_SEED - 1).values[-1])

    def groups(self, target: int) -> Iterator[Group]:
        """The first groups of one class. More than one is needed, because copies of a file make a group too."""
        free = self.labels == target
        for _ in range(_GROUPS):
            if free.sum() >= LEAST_FILES:
                seed = self._seed(target, free)
                yield (group := self._grown(target, seed, free))
                free = free & ~seed & ~group.members

    def _seed(self, target: int, free: Tensor) -> Tensor:
        """A few files that are far from the clean pictures, and on the same side of them."""
        farthest = self.remoteness.where(free, -1).topk(min(int(free.sum()), _CANDIDATES)).indices
        own = self.clean.layers[self.clean.predicted == target]
        sides = F.normalize(self.files.layers[farthest] - own.sum(0) / (len(own) + 1), dim=1)
        cosines, neighbours = (sides @ sides.T).topk(_SEED)
        merit = self.remoteness[farthest][neighbours].median(1).values * cosines[:, 1:].mean(1).relu().sqrt()
        return torch.zeros_like(free).index_fill(0, farthest[neighbours[merit.argmax()]], True)

    def _grown(self, target: int, members: Tensor, free: Tensor) -> Group:
        """Alternate between the direction that sets the members apart, and the files that lie far along it.

        Most of the class may be poison, so at first its clean pictures stand in for all but its most ordinary files.
        """
        own, stand_ins = self.labels == target, self._clean[self.clean.predicted == target]
        doubtful = members | self._odd | (own & (self.remoteness >= self.remoteness.median()))
        moments = self._moments + min(int((doubtful & own).sum()) / max(len(stand_ins), 1), 6) * stand_ins.T @ stand_ins
        for turn in range(_ROUNDS):
            group = self._along(target, members, moments - self._files[doubtful].T @ self._files[doubtful])
            found = free & (group.positions > max(0.45 * group.typical, group.floor))
            if found.sum() < _LEAST_MEMBERS or (turn and found.equal(members)):
                break
            members, doubtful, moments = found, group.positions > group.floor, self._moments
        return group

    def _along(self, target: int, members: Tensor, honest: Tensor) -> Group:
        """Fisher's discriminant between the members, and the points whose second moments are `honest`."""
        mean = honest[-1, :-1] / honest[-1, -1]
        whitening = whitener(honest[:-1, :-1] / honest[-1, -1] - mean.outer(mean))
        whitened = (self.files.layers[members] - mean) @ whitening
        shift, count = whitened.mean(0), len(whitened)
        length = shift.norm() + 1e-12
        direction = whitening @ shift / length
        direction = torch.cat([direction, -(mean @ direction)[None]])
        positions, clean = self._files @ direction, self._clean @ direction
        positions[members] = (count * positions[members] - whitened.square().sum(1) / length) / (count - 1)
        others = positions[(self.labels != target) & ~self._odd]
        floor = max(clean.topk(2).values[1], others.quantile(0.995) if len(others) else 0)
        return Group(target, members, direction, positions, clean, float(positions[members].median()), float(floor))


def _with_ones(vectors: Tensor) -> Tensor:
    return F.pad(vectors, (0, 1), value=1)
