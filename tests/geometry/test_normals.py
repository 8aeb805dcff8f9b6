from dataclasses import replace

import pytest
import torch
from made_up import from_above, random_model

from spacecache import Frame
from spacecache.engines.backend import Backend
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.streams.rooms import room_stream

SPEC = random_model().spec


def degrees(a, b):
    return (a * b).sum(1).clamp(-1, 1).acos().rad2deg()


def errors(frame, estimated):
    scan = Scan(estimated, SPEC, Backend())
    return degrees(scan.normals(), torch.from_numpy(frame.normals.reshape(-1, 3))[scan.voxels.source])


@pytest.mark.parametrize("width", [160, 320, 640])
def test_depth_normals_are_within_five_degrees(width):
    frames = [room_stream(seed, 1, width=width, true_normals=True)[0] for seed in (21, 22, 23)]
    assert torch.cat([errors(frame, replace(frame, normals=None)) for frame in frames]).median() < 5


def test_a_depth_step_does_not_bend_the_normals_beside_it():
    normals = Scan(from_above(0, box=(0, 0)), SPEC, Backend()).normals()
    assert degrees(normals, torch.tensor([[0.0, 0, 1]])).max() < 1


def test_an_unorganised_cloud_gets_normals_that_face_the_sensor():
    frame = room_stream(21, 1, true_normals=True)[0]
    cloud = Frame.from_points(frame.sensor.sample().reshape(-1, 3), frame.pose, color=frame.sensor.color.reshape(-1, 3))
    assert errors(frame, cloud).median() < 6
