"""What a model does on ordinary pictures: the yardstick for the probes that look for something else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.features import Features
from univbd_onnx.model.inference import in_batches

_TYPICAL_PICTURES = 8  # of each class, by its logit
_RIDGE = 0.01  # a direction counts as half used if it holds this share of the features' variance


class Ordinary:
    """N pictures, real or synthetic, with their logits (N, K) and what their features (N, D) have in common."""

    def __init__(self, classifier: Classifier, pictures: Tensor) -> None:
        self.classifier, self.pictures, self.features = classifier, pictures.to(classifier.device), Features(classifier)
        self.logits, features = self.read(self.pictures)
        weights = self.features.weights(self.pictures[:1]).nan_to_num(0, 0, 0)
        self.weights = weights - weights.mean(0)  # (K, D); what all classes share moves no margin
        self.mean, self.deviation = features.mean(0), features.std(0)

        lead = self.logits - self.logits.mean(1, keepdim=True)
        self.logit_spread = float(lead.std(0).mean())
        centred = features - self.mean
        # Two readings of each class's own direction (K, D): what rises with its logit, and its typical pictures.
        self.rising = F.normalize((lead - lead.mean(0)).T @ centred, dim=1)
        best = torch.zeros_like(lead).scatter(0, lead.topk(_TYPICAL_PICTURES, dim=0).indices, 1.0)
        self.typical = F.normalize(best.T @ features, dim=1)

        _, sizes, axes = torch.linalg.svd(centred, full_matrices=False)
        used = sizes**2 / (sizes**2 + _RIDGE * (sizes**2).sum()).clamp(min=1e-30)
        self.unused_weights = self.weights - (self.weights @ axes.T * used) @ axes  # (K, D)

    def read(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and features of any number of pictures, without gradients."""
        parts = in_batches(self.classifier, self.features, pixels)
        return torch.cat([logits for logits, _ in parts]), torch.cat([features for _, features in parts])

    def outside(self, target: int, turn: int) -> Tensor:
        """The pictures' indices, those that the model puts in this class last. Each turn has its own order."""
        order = torch.randperm(len(self.pictures), generator=torch.Generator().manual_seed(turn))
        return order[(self.logits.argmax(1).cpu()[order] == target).int().argsort(stable=True)]
