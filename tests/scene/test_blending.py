from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import color_model, from_above

from spacecache import ReuseSettings, Segmenter
from spacecache.calib.blend import BlendRecorder
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.scene.belief import CLASSES, DECAY, SQUARE, WEIGHT

MODEL = color_model()
# Two like colours, which the model takes for the box and, by a little, for the floor.
WARM, DIM = (130, 40, 100), (114, 40, 116)


def segmenter(memory=True, **settings):
    return Segmenter(MODEL, ReuseSettings("off", memory=memory, scene_cells=1 << 16, **settings), "cpu")


def recall(run, frame):
    return run.memory.recall(run.timeline.advance(Scan(frame, MODEL.spec, run.backend)))


def box_is_right(run, frames):
    result = [run(frame) for frame in frames][-1]
    return (result.labels[frames[-1].labels == 0] == 0).mean()


def test_the_memory_outvotes_one_poor_look():
    frames = [from_above(0, box=(0, 0), color=WARM), from_above(0.3, box=(0, 0), color=DIM)]
    assert box_is_right(segmenter(), frames) == 1 and box_is_right(segmenter(memory=False), frames) == 0


def test_evidence_decays_and_the_variance_shows_disagreement():
    run = segmenter()
    run(from_above(0, box=(0, 0), color=WARM))
    early, late = (recall(run, from_above(time, box=(0, 0))).rows[:, WEIGHT] for time in (0.5, 0.5 + DECAY))
    torch.testing.assert_close(late, early / np.e)
    run(from_above(4, box=(0, 0), color=DIM))
    belief = recall(run, from_above(4.1, box=(0, 0)))
    spread = belief.of_voxels(belief.rows[:, SQUARE] - belief.rows[:, CLASSES].square().sum(1), 0)
    on_box = belief.places.scan.color[:, 0] > 0.5
    assert spread[on_box].min() > 0.02 and spread[~on_box].abs().max() < 2e-3


@pytest.mark.parametrize("shift", [(0.16, 0), (-0.08, 0.12), (0, 0)])
def test_flow_is_found_from_the_stream(shift):
    run = segmenter()
    run(from_above(0, box=(0, 0), size=0.32))
    found = run.motion.flow(recall(run, from_above(0.3, box=shift, x=0.1, size=0.32)))
    if any(shift):
        cells, flow = found
        assert len(cells) > 20 and np.abs(flow.numpy() * 0.02 - shift).max() <= 0.041
    else:
        assert found is None


def test_memory_moves_with_its_object():
    frames = [from_above(0, box=(0, 0), color=WARM), from_above(0.3, box=(0.2, 0), color=DIM)]
    still = segmenter()
    still.motion.follow = lambda belief: belief
    assert box_is_right(segmenter(), frames) > box_is_right(still, frames) + 0.2


def test_a_fit_learns_when_to_distrust_the_memory():
    # A slight change of colour is a true change of class here, so the memory is out of date whenever it disagrees.
    frames = [from_above(n / 3, box=(0, 0), size=1, color=WARM if n % 3 else DIM) for n in range(25)]
    frames = [replace(f, labels=f.labels if n % 3 else np.full_like(f.labels, 2)) for n, f in enumerate(frames)]
    run = segmenter()
    recorder = BlendRecorder(run, torch.arange(256))
    assert np.mean([run(frame) for frame in frames][-1].labels == 2) < 0.7
    fitted = segmenter(blend=recorder.fit())
    assert all((fitted(frame).labels == frame.labels).mean() > 0.99 for frame in frames[:7])
