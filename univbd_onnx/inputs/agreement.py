"""Comparing a model's answers with the labels of a user's pictures."""

import math

import torch
from torch import Tensor

_CLEAR_SHARE, _CLEAR_DEVIATIONS = 0.15, 3
_AGREEING = 0.6


def correct(answers: Tensor, labellings: list[Tensor]) -> Tensor:
    """Which answers (N,) are right, under the reading of the subfolders that suits them best."""
    hits = [answers == labels for labels in labellings] or [torch.zeros(len(answers), dtype=torch.bool)]
    return max(hits, key=lambda each: int(each.sum()))


def beats_chance(right: Tensor, classes: int) -> bool:
    """Whether more of these answers (N,) are right than guessing would explain."""
    count, chance = len(right), 1 / max(classes, 2)
    return int(right.sum()) > count * chance + _CLEAR_DEVIATIONS * math.sqrt(count * chance * (1 - chance))


def clearly_better(right: Tensor, rival: Tensor) -> bool:
    """Whether the first answers (N,) beat the rival's on the same pictures, by a wide and significant lead."""
    gained, lost = int((right & ~rival).sum()), int((rival & ~right).sum())
    return gained - lost >= max(_CLEAR_SHARE * len(right), _CLEAR_DEVIATIONS * math.sqrt(gained + lost), 1)


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of answers (N,) vary, and in much the same way."""
    return kappa(first, second) > _AGREEING


def kappa(first: Tensor, second: Tensor) -> float:
    """Cohen's kappa of two sets of answers (N,): 1 if they agree, and 0 if they do by chance or never vary."""
    chance = float((first[:, None] == second).float().mean())
    return (float((first == second).float().mean()) - chance) / (1 - chance) if chance < 0.9 else 0.0
