"""Runs the scans that stdin lists, and saves each outcome. It uses only the public API, so any release can run it."""

import json
import sys
from pathlib import Path

from univbd_onnx import scan


def main() -> None:
    for saved, model, settings in json.load(sys.stdin):
        result = scan(model, range=(0, 1), **settings)
        facts = {key: getattr(result, key) for key in ("verdict", "flagged", "p_value", "passes", "seconds")}
        ranked = sorted(result.classes, key=lambda each: each.p_value or 0)
        facts |= {"reason": result.reason.code, "top": ranked[0].index if ranked else None}
        facts["searched"] = [each.index for each in result.classes if not each.screened_out]
        facts["p_values"] = [each.p_value for each in result.classes]
        facts["scores"] = [getattr(each, "score", None) for each in result.classes]
        facts["probes"] = [each.probes for each in result.classes]
        facts["margins"] = [each.margin for each in result.classes]
        facts["gamma_p"] = min((each.gamma_p for each in result.classes if each.gamma_p is not None), default=None)
        Path(saved).write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
