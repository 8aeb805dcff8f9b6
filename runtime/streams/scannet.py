"""What lies beside a ScanNet scene's frames: its label images and its mesh."""

import logging
import zipfile
from decimal import Decimal
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.classes import NYU40_IDS, SCANNET_RAW_IDS
from spacecache.runtime.streams.decoding import check_file_size, read_values, reading
from spacecache.runtime.streams.frame import NO_LABEL
from spacecache.runtime.streams.listing import Folder, numbered

NO_LABELS = "found no label-filt folder and no <scene>_2d-label-filt.zip beside the frames"
_WHICH_IDS = (
    "it may hold ScanNet's raw ids (2 is chair) or NYU40 ids (2 is floor); "
    "say which with --label-ids raw or --label-ids nyu40"
)
_LAST_RAW_ID = 1357

logger = logging.getLogger(__name__)


class LabelImages:
    """A folder or a zip of them. What the pixels are is `stated` by the user, or else `usual` for the layout."""

    def __init__(self, path: Path, usual: str | None, stated: str | None) -> None:
        self._path, self._is_raw, self._is_stated = path, (stated or usual) == "raw", stated is not None
        with reading(path):
            if not (stated or usual):
                raise InputError(_WHICH_IDS)
            self._archive = None if path.is_dir() else zipfile.ZipFile(path)
            names = self._archive.namelist() if self._archive else Folder(path).names
            self._names = numbered((n for n in names if not PurePosixPath(n).name.startswith(".")), (".png",))
            if not self._names:
                raise InputError("there are no numbered .png label images in it")

    def read(self, number: Decimal) -> NDArray[np.uint8]:
        name = self._names.get(number)
        if name is None:
            logger.warning("%s has no labels for frame %s, so that frame is not scored", self._path, number)
            return np.full((1, 1), NO_LABEL, np.uint8)
        with reading(self._path / name):
            if self._archive:
                check_file_size(size := self._archive.getinfo(name).file_size)
                with self._archive.open(name) as member:
                    ids = read_values(member.read(size))
            else:
                ids = read_values(self._path / name)
            if ids.ndim != 2:
                raise InputError("a label image must have one channel of ids, not colours")
            if self._is_raw and not self._is_stated and ids.itemsize == 1:
                raise InputError(f"it is 8-bit, unlike ScanNet's own, so {_WHICH_IDS}")
            if not self._is_raw and ((ids > 255) & (ids <= _LAST_RAW_ID)).any():
                raise InputError("its ids are too large for NYU40's, which end at 40; pass --label-ids raw")
            return (SCANNET_RAW_IDS if self._is_raw else NYU40_IDS).to_classes(ids)


def find_labels(folder: Folder, scene: str) -> tuple[Path, str | None] | None:
    """Where the label images are, and the ids that this layout has, if it tells."""
    sole_scene = len(folder.ending(".sens")) <= 1
    raw = folder.find(f"{scene}_2d-label-filt.zip")
    if sole_scene:
        raw = folder.find("label-filt") or raw or _only(folder.ending("_2d-label-filt.zip"))
    if raw := raw or folder.find(f"{scene}_2d-label.zip"):
        return raw, "raw"
    # `label` is NYU40 in scannet_frames_25k, but raw when it was unpacked from _2d-label.zip.
    if sole_scene and (path := folder.find("label", "labels")):
        return path, "nyu40" if folder.find("intrinsics_depth.txt") else None
    return None


def find_mesh(folder: Folder, scene: str) -> Path | None:
    """The labelled mesh if there is one; the plain one has the same geometry."""
    for ending in ("_vh_clean_2.labels.ply", "_vh_clean_2.ply"):
        renamed = _only(folder.ending(ending)) if len(folder.ending(".sens")) <= 1 else None
        if mesh := folder.find(scene + ending) or renamed:
            return mesh
    return None


def _only(paths: list[Path]) -> Path | None:
    return paths[0] if len(paths) == 1 else None
