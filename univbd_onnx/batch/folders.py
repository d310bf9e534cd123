"""The models in a folder. Every file that is a model, or may hide one, becomes a source."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from univbd_onnx.core.errors import ScanError, unreadable
from univbd_onnx.files import exportable, triton
from univbd_onnx.files.formats import ONNX, Kind, kind_by_name, kind_of, not_scanned, safetensors_twin, twin_of
from univbd_onnx.inputs.beside import files_beside

_MOST_ROUTES = 1000  # to one folder; a few links among siblings can make more than could ever be walked


@dataclass
class Source:
    """A model's name in reports, and either its file or the reason why it cannot be scanned."""

    name: str
    file: Path | None = None
    error: ScanError | None = None
    notes: list[str] = field(default_factory=list)


def models_in(
    root: Path, name: Callable[[Path], str], wanted: Callable[[Path], bool], absent: Collection[Path] = ()
) -> list[Source]:
    """The wanted models below a folder. `absent` files belong to it, but were not downloaded."""
    kinds: dict[Path, Kind | ScanError] = {path: named for path in absent if (named := kind_by_name(path, absent))}
    kinds |= _inventory(root, wanted)
    kinds = {path: kinds[path] for path in sorted(kinds) if wanted(path)}
    exports = [path for path, kind in kinds.items() if kind is ONNX]
    scanned = to_export(kinds, exports)
    found = {path: Source(name(path), path) for path in [*exports, *scanned]}
    shards = shards_of(scanned)
    for path, kind in kinds.items():
        if isinstance(kind, ScanError):
            found[path] = Source(name(path), error=kind)
        elif path in found or path in shards:
            continue
        elif kind.may_have_twin and (twin := twin_of(path, exports) or safetensors_twin(path, scanned)):
            alone = "the ONNX file" if twin in exports else "the safetensors weights"
            found[twin].notes.append(f"Not scanned: {name(path)} ({kind.name}). The verdict is for {alone} alone.")
        else:
            found[path] = Source(name(path), path if path.exists() else None, not_scanned(kind))
    # A folder with two names holds each model once, unless the files beside it differ.
    distinct: dict[object, Source] = {}
    for path, source in sorted(found.items()):
        beside = () if source.error else tuple(map(os.path.realpath, files_beside(path)))
        distinct.setdefault((os.path.realpath(path.parent), path.name, beside, str(source.error)), source)
    return list(distinct.values())


def to_export(kinds: Mapping[Path, Kind | ScanError | None], exports: list[Path]) -> list[Path]:
    """The models in other formats that are scanned. One that has been exported already is left to its ONNX file."""
    return [
        path
        for path, kind in kinds.items()
        if isinstance(kind, Kind) and kind.exportable and not (kind.may_have_twin and twin_of(path, exports))
    ]


def shards_of(models: list[Path]) -> set[Path]:
    """The files that are scanned as parts of these models."""
    shards: set[Path] = set()
    for index in (path for path in models if path.name == exportable.INDEX):
        with suppress(ScanError):  # its scan will say what is wrong with it
            shards |= {index.parent / name for name in exportable.shard_names(index)}
    return shards


def _inventory(root: Path, wanted: Callable[[Path], bool]) -> dict[Path, Kind | ScanError]:
    found: dict[Path, Kind | ScanError] = {}
    failures: list[OSError] = []
    versions = []
    for folder, files in _walk(root, failures):
        for path in filter(wanted, files):
            try:
                if kind := kind_of(path, files):
                    found[path] = kind
            except OSError as error:
                found[path] = unreadable(error)
        versions.append((folder, not files or any(map(wanted, files))))
    for folder, included in versions:
        for path, served in _served(folder, found).items():
            if included or path != folder:  # excluding all of a folder's files excludes the folder
                found[path] = served
    return found | {Path(error.filename): unreadable(error) for error in failures}


def _served(folder: Path, found: Mapping[Path, Kind | ScanError]) -> Mapping[Path, Kind | ScanError]:
    """What Triton would load from a folder. None of it is excused by an ONNX twin."""

    def kind(path: Path, phrase: str | None) -> Kind | ScanError:
        known = Kind(phrase) if phrase else found.get(path, ONNX)
        return replace(known, may_have_twin=False) if isinstance(known, Kind) and known is not ONNX else known

    try:
        return {path: kind(path, phrase) for path, phrase in triton.served(folder).items()}
    except OSError as error:
        return {folder: unreadable(error)}
    except ScanError as error:
        return {folder: error}


def _walk(root: Path, failures: list[OSError]) -> Iterator[tuple[Path, set[Path]]]:
    """Each folder with its files. Links are followed under every name, since `exclude` may fit only one of them."""
    above, routes = {root: [root.resolve()]}, Counter[Path]()
    for top, subfolders, files in os.walk(root, onerror=failures.append, followlinks=True):
        folder = Path(top)
        yield folder, {folder / name for name in files}
        trail, names = above.pop(folder), sorted(set(subfolders) - {".git"})
        subfolders.clear()
        for name in names:
            if (place := (folder / name).resolve()) in trail:
                yield folder / name, set()  # a loop is not entered, though Triton may serve from it
                continue
            routes[place] += 1
            if routes[place] <= _MOST_ROUTES:
                subfolders.append(name)
                above[folder / name] = [*trail, place]
            elif routes[place] == _MOST_ROUTES + 1:
                failures.append(OSError(errno.ELOOP, "too many links lead to it", str(folder / name)))
