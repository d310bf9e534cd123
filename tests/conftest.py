import csv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "samples"
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the corpus in ../shared")


@pytest.fixture(scope="session", autouse=True)
def _own_export_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNIVBD_ONNX_EXPORTS", str(tmp_path_factory.mktemp("exports")))
        yield


def manifest(folder):
    """The rows of a corpus's manifest, or none without the corpus."""
    path = SHARED / folder / "manifest.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.is_file() else []
