"""What transformers' image processors do where their file is silent. Checked against transformers 5.27."""

import re
from typing import Any

_HALVES = {"image_mean": 0.5, "image_std": 0.5, "do_normalize": True}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "do_normalize": True}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "do_normalize": True,
}
_WHOLE = {"size": 224, "do_center_crop": False}
_CROPPED = {"crop_size": 224}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "beit": _HALVES | _WHOLE | _CROPPED,
    "bit": _CLIP | _CROPPED,
    "clip": _CLIP | _CROPPED,
    "convnext": _HALVES | {"size": 384},
    "deit": _HALVES | _CROPPED | {"size": 256},
    "dinov3vit": _IMAGENET | _WHOLE,
    "efficientnet": _HALVES | {"size": 346, "crop_size": 289, "do_center_crop": False, "include_top": True},
    "levit": _IMAGENET | _CROPPED,
    "mobilenetv1": _HALVES | _CROPPED,
    "mobilenetv2": _HALVES | _CROPPED,
    "mobilevit": {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "perceiver": _IMAGENET | _WHOLE,
    "poolformer": _IMAGENET | _CROPPED,
    "pvt": _IMAGENET | _WHOLE,
    "segformer": _IMAGENET | {"size": 512},
    "siglip": _HALVES | _WHOLE,
    "siglip2": _HALVES,
    "textnet": _IMAGENET | {"size": 640, "crop_size": 224, "do_center_crop": False},
    "vit": _HALVES | _WHOLE,
}


def class_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The default settings of the class that a processor's file names, or none if that class is not known."""
    name = str(config.get("image_processor_type", config.get("feature_extractor_type", "")))
    return _DEFAULTS.get(re.sub(r"(ImageProcessor|FeatureExtractor).*", "", name).lower(), {})
