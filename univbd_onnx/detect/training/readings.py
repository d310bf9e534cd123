"""What tells poison from an honest group, such as copies or another camera's pictures. See docs/training-files.md."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.detect.baseline import Baseline, LayerStatistics, ridged_inverse
from univbd_onnx.detect.training.groups import Group, GroupSearch, whitener
from univbd_onnx.model.inference import predict
from univbd_onnx.model.layers import logits_from

Loader = Callable[[Tensor], Tensor]  # from the indices of some files to their pixels

_TRIED, _COMPARED, _NEIGHBOURS = 8, 32, 5
_LARGEST = 64  # beyond this, a group's size says no more


@torch.no_grad()
def readings(group: Group, search: GroupSearch, baseline: Baseline, load: Loader) -> dict[str, float]:
    """The group's shape, what its files look like, and what they do to the model."""
    members = group.members.nonzero()[:, 0]
    pixels = load(members[:_COMPARED]).to(baseline.classifier.device)
    found = _shape(group, search) | _looks(group, search, members[:_COMPARED]) | _effects(group, baseline, pixels)
    return {name: float(value) for name, value in found.items()}


def _shape(group: Group, search: GroupSearch) -> dict[str, Tensor | float]:
    count, typical = int(group.members.sum()), max(group.typical, 1)
    between = (search.labels == group.target) & ~group.members & (group.positions > typical / 4)
    return {
        "size": math.log(min(count, _LARGEST)),
        "separation": math.log(typical),
        "remoteness": (search.remoteness[group.members].median() / (search.remoteness.median() + 1e-9) + 1e-3).log(),
        "clean_overlap": group.clean_positions.max() / typical,
        "fringe": between.sum() / count,
        "spread": group.positions[group.members].std() / typical,
    }


def _looks(group: Group, search: GroupSearch, members: Tensor) -> dict[str, Tensor]:
    """Poison is made of other classes' pictures, which differ from one another as much as any do."""
    honest = ~group.members & (group.positions < max(group.floor, 3))
    is_own = torch.cat([search.labels[honest], search.clean.predicted]) == group.target

    def centred(files: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
        others = torch.cat([files[honest], clean])
        return files[members] - others.mean(0), others - others.mean(0)

    def own_neighbours(own: Tensor, others: Tensor) -> Tensor:
        return is_own[(own @ F.normalize(others, dim=1).T).topk(_NEIGHBOURS).indices].float().mean()

    def spacing(points: Tensor) -> Tensor:
        return torch.cdist(points, points).fill_diagonal_(math.inf).amin(1).median() + 1e-6

    colours, others = centred(search.files.colours, search.clean.colours)
    return {
        "early_neighbours": own_neighbours(*centred(search.files.early, search.clean.early)),
        "colour_neighbours": own_neighbours(colours, others),
        "colour_shift": ((colours.mean(0) @ whitener(others.T @ others / len(others))).norm() + 1e-3).log(),
        "variety": (spacing(colours) / spacing(others[: len(colours)])).log().clamp(min=-2.5),
    }


def _effects(group: Group, baseline: Baseline, pixels: Tensor) -> dict[str, Tensor]:
    """A trigger's activations take other pictures to the class, and its own pictures leave the class without them."""
    hosts = baseline.task(group.target).held_out[: min(_TRIED, len(pixels))]
    logits, *_, middle, last, _ = baseline.read(pixels[: len(hosts)])

    def margin(logits: Tensor) -> Tensor:
        return (2 * baseline.margins(logits[None], torch.tensor([group.target], device=logits.device)).median()).asinh()

    common = pixels.mean(0) - baseline.pictures.mean(0)
    found = {"margin": margin(logits)}
    found["average"] = margin(predict(baseline.model, (baseline.pictures[hosts] + common).clamp(0, 1)))
    for name, clean, maps in zip(("middle", "last"), baseline.statistics[-3:-1], (middle, last), strict=True):
        excess = _excess(clean, clean.centred(maps))
        for reading, edited in (("clipped", clean.centred(maps) - excess), ("grafted", clean.maps[hosts] + excess)):
            rest = logits_from(baseline.model, clean.layer, clean.uncentred(edited))
            found[f"{reading}_{name}"] = margin(rest)
    return found


def _excess(clean: LayerStatistics, maps: Tensor) -> Tensor:
    """The part of centred maps (N, positions, C) along their one most novel direction, beyond its usual peak."""
    shift, readers = maps.mean((0, 1)), clean.pooled @ clean.precision
    direction = shift - ridged_inverse(readers @ clean.pooled.T, 0.01) @ (readers @ shift) @ clean.pooled + 1e-9
    for _ in range(2):
        strength = F.normalize((maps.flatten(0, 1) @ (direction @ clean.precision)).relu(), dim=0) ** 2
        direction = F.normalize(strength @ maps.flatten(0, 1), dim=0)
    reader = direction @ clean.precision
    reader = reader / (reader @ direction).clamp(min=1e-20)
    beyond: Tensor = maps @ reader - (clean.maps @ reader).amax(1).quantile(0.5)
    return torch.mul(beyond.relu()[..., None], direction)
