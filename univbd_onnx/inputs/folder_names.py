"""Class names from the subfolders of the clean pictures, where the model's predictions bear them out."""

import torch

from univbd_onnx.inputs.agreement import beats_chance, kappa
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import MOST_PICTURES, read_pictures
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import predict

_FROM_EACH, _LEAST_READ = 8, 40
_LEAST_VOTES, _LEAST_KAPPA = 3, 0.5


def names_from_folders(classifier: Classifier, folder: Folder) -> dict[int, str]:
    """Names by class index. A subfolder names the class that gets most of its pictures, and few of any other's.

    Training tools number the subfolders in sorted order. If the predictions agree with that, all classes are named.
    """
    groups, classes = folder.groups, classifier.classes
    if not 2 <= len(groups) <= classes or not any(map(_is_name, groups)):
        return {}
    most = min(max(_FROM_EACH * len(groups), _LEAST_READ), MOST_PICTURES)
    pictures = read_pictures(folder, classifier.shape, most)
    pictures = pictures.only([number for number, name in enumerate(pictures.folders) if name])
    if not pictures.folders:
        return {}
    places = torch.tensor([groups.index(name) for name in pictures.folders])
    answers = predict(classifier, pictures.pixels).argmax(1).cpu()
    votes = torch.bincount(places * classes + answers, minlength=len(groups) * classes).reshape(len(groups), classes)
    clear = (votes >= _LEAST_VOTES) & (2 * votes > votes.sum(1, keepdim=True)) & (2 * votes > votes.sum(0))
    matched = {index: place for place, index in clear.nonzero().tolist()}

    def borne_out(labels: torch.Tensor) -> bool:
        return kappa(answers, labels) > _LEAST_KAPPA and beats_chance(answers == labels, len(groups))

    if len(groups) == classes and all(index == place for index, place in matched.items()) and borne_out(places):
        matched = {index: index for index in range(classes)}
    elif not borne_out(votes.argmax(1)[places]):
        return {}
    return {index: groups[place] for index, place in matched.items() if _is_name(groups[place])}


def _is_name(text: str) -> bool:
    return any(character.isalpha() for character in text)
