"""Our FLOP count against PyTorch's own counter, and against convolution taps counted by brute force."""

from itertools import product

import pytest
from tiny_models import FAMILIES, tiny_frames, tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from spacecache.runtime.baselines.algm import Algm
from spacecache.runtime.baselines.gitmerge import GitMerge
from spacecache.runtime.baselines.tome import ToMe
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.model.layers import Convolution
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.network import Network
from spacecache.runtime.model.presets import find_preset
from spacecache.runtime.model.work import Work
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.formats import open_stream


def counted(model, run):
    """The pass's output, PyTorch's count outside the convolutions, and each convolution's weight and neighbour map."""
    segmenter = Segmenter(model, "off", "cpu", "torch")
    scan, convolutions = Scan(tiny_frames()[0], model.spec, segmenter.backend), []
    # Made beforehand, as their products are not the network's.
    features, _ = scan.features(), scan.coord
    scan.features = lambda voxels=None: features
    for layer in segmenter.network.modules():
        if isinstance(layer, Convolution):
            layer.register_forward_hook(lambda layer, inputs, _: convolutions.append((layer.weight, inputs[1])))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = run(segmenter, scan)
    # The reference convolution multiplies its empty taps too.
    dense = counter.get_total_flops() - sum(2 * len(taps) * weight.numel() for weight, taps in convolutions)
    return scan, output, dense, convolutions


def occupied_taps(level, size):
    cells, reach = set(map(tuple, level.coord.tolist())), range(-(size // 2), size // 2 + 1)
    return sum((x + i, y + j, z + k) in cells for x, y, z in cells for i, j, k in product(reach, repeat=3))


@pytest.mark.parametrize("patch_size", [48, 4096])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_plain_network(family, patch_size):
    model = tiny_model(family, patch_size)
    spec = model.spec.network
    scan, output, expected, _ = counted(
        model, lambda segmenter, scan: segmenter.compute(scan, Work.whole(scan.pyramid))
    )
    if spec.stem_size > 1:
        expected += 2 * occupied_taps(scan.pyramid[0], spec.stem_size) * spec.in_channels * spec.encoder[0].width
    for stages in (spec.encoder, spec.decoder):
        for level, stage in zip(scan.pyramid, stages, strict=False):
            if stage.conv:  # with the Linear that follows it, which loading folds away
                expected += stage.blocks * 2 * (occupied_taps(level, 3) + len(level)) * stage.width**2
            if stage.attention and len(level) > patch_size:  # less the queries that pad the last patch
                expected -= stage.blocks * 4 * (-len(level) % patch_size) * patch_size * stage.width
    if not spec.decoder:  # as published, the head runs on every voxel
        for level, stage in zip(scan.pyramid, spec.encoder, strict=True):
            expected += 2 * (len(scan.pyramid[0]) - len(level)) * stage.width * spec.classes
    assert output.flops.total() == expected


@pytest.mark.parametrize(("method", "setting"), [(ToMe, 0.2), (Algm, 0.5), (GitMerge, 0.8)])
@pytest.mark.parametrize("family", ["litept", "ptv3"])
def test_merging_with_its_scoring(family, method, setting):
    model = tiny_model(family, 4096)
    spec = model.spec.network
    scan, output, expected, convolutions = counted(model, lambda *given: method(*given, setting)())
    for weight, taps in convolutions:
        expected += 2 * (int((taps >= 0).sum()) + len(taps) * (len(weight) == 27)) * weight[0].numel()
    if method is Algm:  # its windows are scored without a matrix product
        expected += 2 * len(scan.pyramid[0]) * spec.encoder[0].width
    if method is GitMerge:  # its attention has a spare channel in each head
        for level, stage in (
            *zip(scan.pyramid, spec.encoder, strict=True),
            *zip(scan.pyramid, spec.decoder, strict=False),
        ):
            expected -= stage.attention * stage.blocks * 4 * stage.heads * (len(level) - int(len(level) * setting)) ** 2
    assert output.flops.total() == expected
    assert output.flops.scoring > 0


def test_litept_b_in_the_kitchen(shared):
    """In the recording's own tilted axes. The count does not depend on the weights."""
    spec = find_preset("litept-b-scannet").spec
    segmenter = Segmenter(Model(spec, Network(spec.network)), "off")
    gflops = [segmenter(frame).gflops for frame in open_stream(shared / "streams/kitchen-3hz", stride=25, up="z")]
    assert sum(gflops) / len(gflops) == pytest.approx(47, rel=0.05)
