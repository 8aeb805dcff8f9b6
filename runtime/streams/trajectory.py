"""Poses over time, and the two pose files that everyone writes: KITTI's and TUM's."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.decoding import reading
from spacecache.runtime.streams.text import cells, parse_table, read_rows

Floats = NDArray[np.float64]

# Seconds between two measurements that count as simultaneous; TUM's tools use the same.
SAME_TIME = 0.02

_COLUMN_NAMES = ("t|ts|time.*|stamp", *(f"(t|p|pos)?[_.]?{x}" for x in "xyz"), *(f"q[_.]?{x}" for x in "xyzw"))


def nearest(times: Floats, wanted: Floats) -> NDArray[np.intp]:
    """The index of the sorted `times` that is nearest to each of `wanted`."""
    return np.searchsorted(times[:-1] + np.diff(times) / 2, wanted)


def pose_matrices(rows: Floats) -> Floats:
    """(N, 4, 4) from rows of x, y, z, qx, qy, qz, qw. A row that is not finite, or has no rotation, is lost."""
    good = np.isfinite(rows).all(1) & rows[:, 3:].any(1)
    lengths = np.linalg.norm(rows[good, 3:], axis=1)
    if (wrong := np.abs(lengths - 1) > 0.02).any():
        raise InputError(f"a quaternion has length {lengths[wrong][0]:.3g}; poses must be x y z qx qy qz qw")
    poses = np.full((len(rows), 4, 4), np.nan)
    if good.any():
        poses[good] = np.eye(4)
        poses[good, :3, :3] = Rotation.from_quat(rows[good, 3:]).as_matrix()
        poses[good, :3, 3] = rows[good, :3]
    return poses


@dataclass(frozen=True)
class Trajectory:
    times: Floats  # (N,) seconds, in any order
    poses: Floats  # (N, 4, 4)

    def at(self, wanted: Floats, longest_gap: float | None = None) -> Floats:
        """Interpolated across gaps of up to `longest_gap`, by default a few of the usual step; else lost."""
        times, first = np.unique(self.times, return_index=True)
        poses = self.poses[first]
        if longest_gap is None:
            longest_gap = max(0.25, 2.5 * float(np.median(np.diff(times)))) if len(times) > 1 else 0
        closest = nearest(times, wanted)
        result: Floats = np.where((np.abs(times[closest] - wanted) <= SAME_TIME)[:, None, None], poses[closest], np.nan)
        after = np.searchsorted(times, wanted).clip(max=len(times) - 1)
        before = (after - 1).clip(0)
        gap, finite = times[after] - times[before], np.isfinite(poses.sum((1, 2)))
        inside = (times[before] < wanted) & (wanted < times[after]) & (gap <= longest_gap)
        inside &= finite[before] & finite[after]
        if inside.any():
            a, b = poses[before[inside]], poses[after[inside]]
            share = ((wanted - times[before])[inside] / gap[inside])[:, None]
            turn = Rotation.from_matrix(a[:, :3, :3].transpose(0, 2, 1) @ b[:, :3, :3]).as_rotvec()
            a[:, :3, :3] = a[:, :3, :3] @ Rotation.from_rotvec(turn * share).as_matrix()
            a[:, :3, 3] += share * (b[:, :3, 3] - a[:, :3, 3])
            result[inside] = a
        return result


def read_poses(path: Path) -> tuple[Floats, Floats | None]:
    """(N, 4, 4) poses, and their times if the file is in TUM's format."""
    with reading(path):
        table = parse_table(_in_named_order(path, read_rows(path)))
        if table.shape[1] == 8:
            if not (np.abs(table[:, 0]) < 1e11).all():
                raise InputError("the first column must be a time in seconds")
            return pose_matrices(table[:, 1:]), table[:, 0]
        if table.shape[1] == 4:
            table = _one_matrix_a_row(table)
        if table.shape[1] not in (12, 16):
            raise InputError(
                f"its lines have {table.shape[1]} numbers; a pose is a 3x4 or 4x4 matrix, on one line or a line "
                "for each row, or one line of 8 (timestamp x y z qx qy qz qw)"
            )
        poses = np.tile(np.eye(4), (len(table), 1, 1))
        poses[:, : table.shape[1] // 4] = table.reshape(len(table), -1, 4)
        poses[~np.isfinite(table).all(1) | ~poses[:, :3].any((1, 2))] = np.nan
        return poses, None


def _one_matrix_a_row(table: Floats) -> Floats:
    """From 4x4 or 3x4 matrices that are written one below another."""
    is_last_row = (table == (0, 0, 0, 1)).all(1)
    height = 4 if is_last_row.any() else 3
    if len(table) % height or (np.flatnonzero(is_last_row) % 4 != 3).any():
        raise InputError(f"its {len(table)} lines of four numbers are not whole {height}x4 matrices")
    return table.reshape(-1, height * 4)


def _in_named_order(path: Path, rows: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Where a header or a comment above the rows names their columns, it decides which is which."""
    for header in path.read_text(encoding="utf-8-sig").splitlines()[: rows[0][0] if rows else 0]:
        names = cells(header.lower().strip("#% "))
        columns = [next((i for i, name in enumerate(names) if re.fullmatch(p, name)), -1) for p in _COLUMN_NAMES]
        if min(columns) >= 0 and len(names) == len(cells(rows[0][1])):
            table = [(number, cells(line)) for number, line in rows]
            for number, row in table:
                if len(row) != len(names):
                    raise InputError(f"line {number} has {len(row)} values, but the header names {len(names)}")
            return [(number, " ".join(row[column] for column in columns)) for number, row in table]
        if 0 <= columns[7] < columns[4]:
            raise InputError("its header puts qw before qx; name the columns timestamp x y z qx qy qz qw, in any order")
    return rows
