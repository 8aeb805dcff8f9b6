"""config.py, saved and hand-written, and how it dates a PTv3 model."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from experiments import make_config, probe, write_config, write_experiment

from spacecache.engines.errors import InputError
from spacecache.runtime.model.experiment import experiment_spec
from spacecache.runtime.model.loading import load_model
from spacecache.runtime.model.presets import PRESETS
from spacecache.runtime.model.spec import Preprocessing

HAND_WRITTEN = """\
'''Waymo, by hand. Größe: small.'''
from pointcept.datasets.meta import WEIGHTS

_base_ = ["../_base_/default_runtime.py"]
names = {names}
width = 36
grid: float = 1 / 20
common = dict(qkv_bias=True, qk_scale=None)
model = dict(
    type="DefaultSegmentorV2",
    num_classes=len(names),
    backbone=dict(
        type="LitePT-v1",
        enc_channels=(width, 2 * width, 4 * width, 252, 504),
        enc_patch_size=[1024] * 5,  # a comment
        enc_depths=(2, 2, 2) + (6, 2),
        drop_path=WEIGHTS.drop,
        mlp_ratio=2,
        **common,
    ),
    criteria=[dict(weight=[w**2 for w in WEIGHTS], ignore_index=-1)],
)
model["backbone"]["mlp_ratio"] = 4
steps = [dict(type="GridSample", grid_size=grid), {{"type": "Collect", "feat_keys": ("coord", "strength")}}]
data = dict(names=names, val=dict(transform=steps))
""".format(names=list(PRESETS["litept-s-waymo"].spec.class_names))


@pytest.fixture
def describe(tmp_path):
    def spec_of(config, encoding="utf-8"):
        path = tmp_path / "config.py"
        path.write_bytes(config.encode(encoding)) if isinstance(config, str) else write_config(path, config)
        return experiment_spec(path, None)

    return spec_of


def with_steps(*steps, family="LitePT", **backbone):
    config = make_config()
    config["data"]["val"]["transform"] = list(steps)
    config["model"]["backbone"] = {"type": family, "in_channels": 6, **backbone}
    return config


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_hand_written_config_equals_its_preset(describe, newline, encoding):
    spec = describe(HAND_WRITTEN.replace("\n", newline), encoding)
    assert replace(spec, name="litept-s-waymo") == PRESETS["litept-s-waymo"].spec


def test_bases_are_inherited(describe, tmp_path):
    write_config(tmp_path / "bases" / "small.py", make_config())
    spec = describe("_base_ = 'bases/small.py'\nmodel = dict(backbone=dict(mlp_ratio=2))")
    assert spec.network == replace(describe(make_config()).network, mlp_ratio=2)
    for base in ("gone.py", "config.py"):
        with pytest.raises(InputError, match=f"base {base} is missing or inherits from itself"):
            describe(f"_base_ = ['{base}']")


def test_nothing_is_executed(describe, tmp_path):
    marker = tmp_path / "ran"
    call = f"open({str(marker)!r}, 'w')"
    assert describe(f"{HAND_WRITTEN}log = {call}\nimport no_such_module").network.classes == 22
    with pytest.raises(InputError, match="is code"):
        describe(HAND_WRITTEN + call)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("names=names", "names=WEIGHTS", r"data\.names is computed by code on line 25"),
        ("[1024] * 5", "[1024] * 99999 * 99999", "enc_patch_size is computed"),
        ("[1024] * 5", "[1024] * 4", "enc_patch_size has 4 entries where 5"),
        ("len(names)", "21", r"data\.names has 22 entries where 21"),
        ("len(names)", "300", "1 to 255 classes"),
        ("1 / 20", "'5 cm'", "grid_size is '5 cm'"),
        ("1 / 20", "0", "positive grid_size"),
        ("252", "280", "280 channels"),
        ("width = 36", "width = = 36", "line 6"),
        ('"strength"', '"ring"', "'ring' is not supported"),
        ('"strength"', '"color"', "6 channels, but in_channels is 4"),
        ("DefaultSegmentorV2", "PG-v1m1", "PG-v1m1"),
        ("LitePT-v1", "SpUNet-v1m1", "SpUNet-v1m1"),
        ("steps = [", "common.update(qk_scale=1)\nsteps = [", "line 24 is code"),
        ("steps = [", "steps = [dict(type='NormalizeCoord'), ", "NormalizeCoord"),
        ("steps = [", "steps = [dict(type='RandomScale', scale=[0.9, 1.1]), ", "RandomScale"),
    ],
)
def test_faults_are_named(describe, old, new, message):
    with pytest.raises(InputError, match=rf"config\.py: .*{message}"):
        describe(HAND_WRITTEN.replace(old, new))


@pytest.mark.parametrize(
    ("option", "value"),
    {
        "enable_rpe": True,
        "pdnorm_bn": True,
        "pdnorm_ln": True,
        "qk_scale": 0.2,
        "qkv_bias": False,
        "pre_norm": False,
        "layer_scale": 1e-5,
        "stride": (4,),
        "order": ("z", "peano"),
        "window_shift": 1,
    }.items(),
)
def test_unsupported_options_are_refused_by_name(describe, option, value):
    config = make_config("PT-v3m1")
    config["model"]["backbone"][option] = value
    with pytest.raises(InputError, match=rf"model\.backbone\.{option}"):
        describe(config)


def test_edited_configs_give_a_spec_or_an_input_error(describe):
    rng, refused = random.Random(0), 0
    words = ["None", "()", "{}", "-1", "0", "1e999", "'z'", "[[]]", "x", "dict", "True", "names", "model", "", "*steps"]
    for _ in range(400):
        start = rng.choice([i + 1 for i, letter in enumerate(HAND_WRITTEN) if letter in "=(["])
        end = min(HAND_WRITTEN.find(letter, start) % len(HAND_WRITTEN) for letter in ",)\n")
        try:
            describe(HAND_WRITTEN[:start] + rng.choice(words) + HAND_WRITTEN[end:])
        except InputError:
            refused += 1
    assert 100 < refused < 400


def test_utonias_outdoor_steps(describe):
    config = with_steps(
        {"type": "RandomScale", "scale": [0.2, 0.2]},
        {"type": "PointClip", "point_cloud_range": (-15.04, -15.04, -0.8, 15.04, 15.04, 0.4)},
        {"type": "GridSample", "grid_size": 0.01},
        {"type": "NormalizeColor"},
        {"type": "Collect", "feat_keys": ("coord", "color", "normal")},
        family="PT-v3m3",
        in_channels=9,
        rope_base=None,
    )
    config["data"]["val"]["type"] = "WaymoDataset"
    found, expected = describe(config).preprocessing, PRESETS["utonia-decoder-waymo"].spec.preprocessing
    assert found.clamp == pytest.approx(expected.clamp)
    assert replace(found, clamp=expected.clamp) == expected


def test_colour_that_is_raw_or_always_dropped(describe):
    drop = {"type": "RandomDropColor", "drop_ratio": 1.0, "drop_application_ratio": 1.0}
    config = with_steps(drop, {"type": "GridSample"}, {"type": "Collect", "feat_keys": ("color", "normal")})
    expected = Preprocessing(("color", "normal"), 0.05, color_range=(0, 255), blank=("color",))
    assert describe(config).preprocessing == expected
    config["data"]["val"] |= {"if_color": False, "transform": config["data"]["val"]["transform"][1:]}
    assert describe(config).preprocessing == expected


def test_scannets_misspelt_class_is_corrected(describe):
    config = make_config()
    config["data"]["names"] = ["wall", "refridgerator", "sink"]
    assert describe(config).class_names == ("wall", "refrigerator", "sink")


def test_the_test_split_serves_when_there_is_no_val(describe):
    config = make_config()
    expected, steps = describe(config), config["data"].pop("val")["transform"]
    config["data"]["test"] = {"transform": steps[:1], "test_cfg": {"voxelize": steps[1], "post_transform": steps[2:]}}
    assert describe(config) == expected


# Whether later convolutions read the MLP, the curve depth, and the colour range.
ARITHMETIC = {
    "ptv3-base-scannet": (True, "root-tight", (-1, 1)),
    "ptv3-base-v1.5.2": (False, "root-tight", (-1, 1)),
    "ptv3-base-current": (False, "root", (0, 1)),
}


def arithmetic(model):
    return model.spec.network.conv_reads_mlp, model.spec.network.curve_depth, model.spec.preprocessing.color_range


@pytest.mark.parametrize(
    ("names", "preset"),
    [
        ({"empty_cache": False, "hooks": []}, "ptv3-base-scannet"),
        ({"empty_cache": False, "empty_cache_per_epoch": False}, "ptv3-base-v1.5.2"),
        ({"empty_cache_per_epoch": False, "amp_dtype": "float16"}, "ptv3-base-current"),
    ],
)
def test_a_saved_config_dates_ptv3(tmp_path, names, preset):
    assert arithmetic(load_model(write_experiment(tmp_path, "PT-v3m1", **names))) == ARITHMETIC[preset]


@pytest.mark.parametrize("names", [{}, {"_base_": ["../_base_/default_runtime.py"], "empty_cache": False}])
def test_an_undated_ptv3_asks_and_a_preset_answers(tmp_path, names):
    write_experiment(tmp_path, "PT-v3m1", **names)
    with pytest.raises(InputError, match=f"Which Pointcept release.*--preset.*{'.*'.join(ARITHMETIC)}"):
        load_model(tmp_path)
    models = [load_model(tmp_path, preset) for preset in ARITHMETIC]
    assert [arithmetic(model) for model in models] == list(ARITHMETIC.values())
    assert all(model.spec.preprocessing.grid_size == 0.03 and len(model.class_names) == 3 for model in models)
    assert not any(torch.allclose(probe(a), probe(b), atol=1e-3) for a, b in itertools.combinations(models, 2))
    (tmp_path / "config.py").unlink()
    with pytest.raises(InputError, match="Which Pointcept release"):
        load_model(tmp_path)


def test_only_enc_mode_dates_a_hand_written_ptv3(describe):
    config = make_config("PT-v3m1")
    config["model"]["backbone"]["cls_mode"] = False
    with pytest.raises(InputError, match="Which Pointcept release"):
        describe(config)
    config["model"]["backbone"]["enc_mode"] = False
    assert describe(config).network.curve_depth == "root"


@pytest.mark.parametrize(
    ("target", "margin", "divisor", "preset"),
    [
        ("", "", "127.5 - 1", "ptv3-base-scannet"),
        ("point.sparse_conv_feat = ", "", "127.5 - 1", "ptv3-base-v1.5.2"),
        ("point.sparse_conv_feat = ", " + 1", "255", "ptv3-base-current"),
    ],
)
def test_the_saved_code_outranks_the_config(tmp_path, target, margin, divisor, preset):
    write_experiment(tmp_path, "PT-v3m1", empty_cache_per_epoch=False, amp_dtype="float16")
    sources = {
        "models/point_transformer_v3/point_transformer_v3m1_base.py": (
            f"x = 1\n{target}point.sparse_conv_feat.replace_feature(\n  point.feat\n)  # note\nreturn point\n"
        ),
        "models/utils/structure.py": f"depth = int(self.grid_coord.max(){margin}).bit_length()\n",
        "datasets/transform.py": f'class NormalizeColor:\n  d["color"] = d["color"] / {divisor}\n',
    }
    for file, source in sources.items():
        write_config(tmp_path / "code" / "pointcept" / file, {}).write_text(source)
    assert arithmetic(load_model(tmp_path)) == ARITHMETIC[preset]
