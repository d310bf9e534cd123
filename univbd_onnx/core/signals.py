"""What each signal means, in plain words. The scan and the reports both read this, and it does not import torch."""

TRAINING_FILES = "training_files"
CLEAR = 2  # the z score above which a signal is worth naming

# The change that each of the search's signals tries.
CHANGES = {
    "small_patch": "a tiny patch",
    "patch": "a small patch",
    "pattern": "a faint pattern",
    "smooth_pattern": "a faint second picture",
    "stripes": "a faint striped pattern",
    "tone": "a colour filter",
    "texture": "an everyday distortion",
    "sticker": "a plain sticker",
}
# Saved reports of releases 0.1 and 0.2 hold these signals too.
_FORMER_CHANGES = {
    "tiny_patch": CHANGES["small_patch"],
    "wide_patch": "a larger patch",
    "faint_shift": CHANGES["pattern"],
    "strong_shift": "a visible pattern",
    "colour_filter": CHANGES["tone"],
    "tone_curve": CHANGES["tone"],
    "warp": "a slight warp",
}
_FORMER_MEANINGS = {
    "margin": "this class can be made to win by an unusual lead",
    "outside_class": "this class can win without its usual features",
    "unused_features": "features that ordinary pictures lack raise this class",
    "idle_weights": "this class relies on features that clean pictures leave idle",
    "weight_sum": "this class has unusually large weights",
    "weight_skew": "this class relies on a few large weights",
}
_MEANINGS = (
    {name: f"{change} forces this class" for name, change in (CHANGES | _FORMER_CHANGES).items()}
    | _FORMER_MEANINGS
    | {TRAINING_FILES: "a group of its training files is unlike any clean picture"}
)


def meaning(signal: str) -> str:
    """What a high value shows about a class. A signal of a later release keeps its name."""
    return _MEANINGS.get(signal, signal.replace("_", " "))
