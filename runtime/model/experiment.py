"""What a Pointcept experiment's config.py says about its model: the network, the preprocessing and the classes."""

import logging
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from spacecache.engines.errors import InputError
from spacecache.runtime.model.backbones import (
    POINTCEPT_1_5_1,
    POINTCEPT_1_5_2,
    POINTCEPT_CURRENT,
    PTV3,
    UTONIA,
    Release,
    network_spec,
)
from spacecache.runtime.model.config import Section, read_config
from spacecache.runtime.model.presets import PTV3_QUESTION, Preset
from spacecache.runtime.model.spec import FEATURE_WIDTHS, Feature, ModelSpec, Preprocessing

logger = logging.getLogger(__name__)

# Labels are uint8, and 255 means no label.
_MAX_CLASSES = 255
# Only training's saved config has these: it merges them in from the runtime defaults.
_RUNTIME_DEFAULTS = ("empty_cache", "find_unused_parameters", "sync_bn", "hooks")
_BOOKKEEPING = {"Copy", "Update", "Add", "ToTensor", "SphereCrop", "ShufflePoint"}
_DROPS: dict[str, Feature] = {"RandomDropColor": "color", "RandomDropNormal": "normal"}


def experiment_spec(path: Path, preset: Preset | None) -> ModelSpec:
    """`path` is the config. A PTv3 preset says which release trained the model; any other must agree with it."""
    try:
        return _describe(read_config(path), path.parent, preset)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _describe(config: Section, folder: Path, preset: Preset | None) -> ModelSpec:
    model, data = config.section("model"), config.section("data")
    if (segmentor := model.get("type", str)) != "DefaultSegmentorV2":
        raise InputError(f"model.type is {segmentor!r}. Only DefaultSegmentorV2, semantic segmentation, is supported.")
    backbone, classes = model.section("backbone"), model.get("num_classes", int)
    if not 0 < classes <= _MAX_CLASSES:
        raise InputError(f"model.num_classes is {classes}; labels hold 1 to {_MAX_CLASSES} classes.")
    names = data.items("names", str, classes)
    network, release = network_spec(backbone, classes), POINTCEPT_CURRENT
    family = backbone.get("type", str)
    if family == PTV3:
        release = _choose_release(config, folder, preset)
        network = network_spec(backbone, classes, release)
    preprocessing = _preprocessing(data, release, family)
    if (channels := sum(FEATURE_WIDTHS[name] for name in preprocessing.features)) != network.in_channels:
        raise InputError(
            f"feat_keys {preprocessing.features} have {channels} channels, but in_channels is {network.in_channels}."
        )
    if preset and not (family == PTV3 and preset.release):
        expected = preset.spec
        if (expected.network, expected.preprocessing.voxel_size) != (network, preprocessing.voxel_size):
            raise InputError(f"it describes another model than the preset {expected.name}. Leave the preset out.")
    # Pointcept's ScanNet configs misspell this class.
    names = tuple("refrigerator" if name == "refridgerator" else name for name in names)
    return ModelSpec(folder.name, network, preprocessing, names)


def _choose_release(config: Section, folder: Path, preset: Preset | None) -> Release:
    from_code = _release_of_code(folder / "code" / "pointcept")
    if preset and preset.release:
        if from_code not in (None, preset.release):
            logger.warning("%s computes differently from the preset %s.", folder / "code", preset.spec.name)
        return preset.release
    if from_code:
        return from_code
    if "amp_dtype" in config or "enc_mode" in config.section("model").section("backbone"):
        return POINTCEPT_CURRENT
    if "_base_" in config or not any(name in config for name in (*_RUNTIME_DEFAULTS, "empty_cache_per_epoch")):
        raise InputError(f"neither this config nor a code/ folder beside it dates the model. {PTV3_QUESTION}")
    if "empty_cache_per_epoch" in config:
        return POINTCEPT_1_5_2
    logger.warning(
        "%s: taken for Pointcept 1.5.1 or earlier. If it was trained on untagged code of 26 March to 17 May 2024, "
        "add --preset ptv3-base-v1.5.2.",
        folder,
    )
    return POINTCEPT_1_5_1


def _release_of_code(package: Path) -> Release | None:
    """Reads each of the three changes from the source copy that training leaves, so untagged code is right too."""

    def find(file: str, pattern: bytes) -> bytes | None:
        path = package / file
        source = re.sub(rb"#.*|\s", b"", path.read_bytes()) if path.is_file() else b""
        return match[1] if (match := re.search(pattern, source)) else None

    assigned = find(
        "models/point_transformer_v3/point_transformer_v3m1_base.py",
        rb"(=?)point\.sparse_conv_feat\.replace_feature\(point\.feat\)returnpoint",
    )
    margin = find("models/utils/structure.py", rb"depth=int\(self\.grid_coord\.max\(\)(\+1|)\)\.bit_length")
    divisor = find("datasets/transform.py", rb'classNormalizeColor.{0,200}?\["color"\]/=?(127\.5-1|255)')
    if assigned is None or margin is None or divisor is None:
        return None
    colors = POINTCEPT_CURRENT if divisor == b"255" else POINTCEPT_1_5_1
    return Release(conv_reads_mlp=not assigned, tight_depth=not margin, color_range=colors.color_range)


def _evaluation_steps(data: Section) -> tuple[Section, list[Section]]:
    """The dataset that the model was evaluated on, and its transforms in order."""
    if "val" in data or "test" not in data:
        return data.section("val"), data.section("val").sections("transform")
    test = data.section("test")
    tail = test.section("test_cfg")
    return test, [*test.sections("transform"), tail.section("voxelize"), *tail.sections("post_transform")]


def _preprocessing(data: Section, release: Release, family: str) -> Preprocessing:
    dataset, steps = _evaluation_steps(data)
    found = Preprocessing(features=(), grid_size=0.0, centred=False, color_range=(0.0, 255.0))
    for step in steps:
        found = replace(found, **_effect(step, found, release))
    if not found.features or not 0 < found.grid_size < math.inf:
        raise InputError(f"{dataset.name} needs a GridSample with a positive grid_size and a Collect with feat_keys.")
    if not dataset.get("if_color", bool, True) and "color" not in found.blank:
        found = replace(found, blank=("color", *found.blank))
    if family == UTONIA:
        found = replace(found, optional=("color", "normal"), vehicle_frame=not found.centred)
        if "Waymo" in dataset.get("type", str, ""):
            found = replace(found, blank=("color", "normal"))
    if "color" not in found.features:
        return replace(found, color_range=(0.0, 1.0))
    # Without positions among its features, an indoor model needs the z-up world but not the shift.
    return replace(found, centred=found.centred or "coord" not in found.features)


def _effect(step: Section, before: Preprocessing, release: Release) -> dict[str, Any]:
    """The fields of Preprocessing that one transform sets."""
    match step.get("type", str):
        case "CenterShift" if before.centred or step.get("apply_z", bool, True):
            return {"centred": True}
        case "GridSample":
            return {"grid_size": step.get("grid_size", float, 0.05)}
        case "NormalizeColor":
            return {"color_range": release.color_range}
        case "RandomScale" if not before.grid_size:
            low, high = step.items("scale", float, 2)
            if 0 < low == high:
                return {"scale": before.scale * low}
        case "PointClip" if not before.centred:
            return {"clamp": tuple(limit / before.scale for limit in step.items("point_cloud_range", float, 6))}
        case "Collect":
            features = step.items("feat_keys", str)
            if unknown := [name for name in features if name not in FEATURE_WIDTHS]:
                raise InputError(f"the feature {unknown[0]!r} is not supported; streams give {tuple(FEATURE_WIDTHS)}.")
            return {"features": cast(tuple[Feature, ...], features)}
        case kind if kind in _DROPS:
            if step.get("drop_ratio", float, 0.0) == step.get("drop_application_ratio", float, 0.0) == 1:
                return {"blank": (*before.blank, _DROPS[kind])}
        case kind if kind in _BOOKKEEPING:
            return {}
    raise InputError(f"{step.name}: the transform {step.get('type', str)} is not supported in this form or place.")
