"""Labels a stream, one frame at a time."""

import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from spacecache.engines.errors import InputError
from spacecache.runtime.cache.keys import Places
from spacecache.runtime.cache.manager import CacheManager, Plan
from spacecache.runtime.cache.settings import ReuseSettings
from spacecache.runtime.cache.timeline import Timeline
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.model.deploy import deploy
from spacecache.runtime.model.forward import Forward, Output
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.work import Work
from spacecache.runtime.result import Result, StageCount, pack_voxels, unpack_points
from spacecache.runtime.scene.attention import MemoryAttention
from spacecache.runtime.scene.belief import Belief, Observation
from spacecache.runtime.scene.limits import MAP_CELLS, checked_map_cells
from spacecache.runtime.scene.mapper import Mapper
from spacecache.runtime.scene.memory import SceneMemory
from spacecache.runtime.scene.motion import MotionTracker
from spacecache.runtime.scene.scene import Scene
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.pose_watch import PoseWatcher

logger = logging.getLogger(__name__)


class Segmenter:
    """Holds one stream's cache and scene memory. Call it with each frame in turn, from one thread at a time."""

    def __init__(
        self,
        model: Model,
        reuse: str | ReuseSettings = "auto",
        device: str = "auto",
        backend: str = "auto",
        *,
        map: bool = False,
        map_cells: int = MAP_CELLS,
    ) -> None:
        """With `map`, the scene memory has room for `map_cells` and also keeps occupancy."""
        self.model, self.map = model, map
        self.settings = (reuse if isinstance(reuse, ReuseSettings) else ReuseSettings(reuse)).resolve(model.spec)
        self.network, self.backend = deploy(model, device, backend)
        self.cache = CacheManager(self.network, self.settings, self.backend)
        self._remembers = map or self.settings.uses_scene
        cells = checked_map_cells(map_cells) if map else self.settings.scene_cells if self._remembers else 0
        self.memory = SceneMemory(len(model.class_names), cells, self.backend, map)
        self.attention = MemoryAttention(self.settings.blend, model.class_names, self.backend)
        self.motion = MotionTracker(self.memory)
        self.mapper = Mapper(model.spec, self.memory)
        # Called with each step's name as the step ends; for profilers.
        self.on_step: Callable[[str], None] = lambda name: None
        self.reset()

    @torch.inference_mode()
    def reset(self) -> None:
        """Starts a new sequence."""
        self.timeline, self.poses = Timeline(self.settings), PoseWatcher()
        self.cache.clear()
        self.motion.clear()
        self.mapper.clear()
        self.memory.clear()

    @property
    def scene(self) -> Scene:
        """The map. Without `map` it holds only recent labels: no free space, and things that have left stay in it."""
        if not self._remembers:
            raise InputError("these reuse settings keep no scene memory: pass map=True to the Segmenter")
        return self.mapper.scene

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> Result:
        started = time.perf_counter()
        if frame.problem is not None:
            return Result.unlabelled(frame.shape, frame.problem)
        if self.map:
            self.mapper.check(frame)
        scan = Scan(frame, self.model.spec, self.backend)
        if scan.is_empty:
            return Result.unlabelled(frame.shape, "no point within reach")
        self.on_step("voxelise")
        try:
            return self._label(scan, started)
        except BaseException:
            self.timeline.flush()  # a commit may have been cut short
            raise

    def _label(self, scan: Scan, started: float) -> Result:
        places = self._locate(scan)
        belief = self.memory.recall(places) if places and self._remembers else None
        plan = self.cache.plan(places, belief, self.timeline.interval) if places else Plan(Work.whole(scan.pyramid))
        self.on_step("lookup")

        output = observation = None
        if plan.work:
            belief = self.motion.follow(belief) if belief and self.settings.memory else belief
            output = self.compute(scan, plan.work)
            observation = Observation(scan, plan.work.decoder[0].computed, output.logits.float().softmax(1))
        scores = self._scores(belief, observation, plan.guessed)
        (records,) = self.backend.replay(pack_voxels, [scores, plan.reused, plan.provisional])
        self.on_step("label")

        if places and plan.work and output and observation:
            self.cache.commit(places, plan.work, output, observation)
        if belief and observation:
            self.memory.commit(belief, observation, replace=self.settings.uses_scene and not self.settings.memory)
            self.motion.remember(belief)
        if places and self.map:
            self.mapper.update(places, observation)
        self.on_step("commit")

        points = unpack_points(records, scan.voxels.of_point, scan.frame.shape)
        gflops = output.flops.total() / 1e9 if output else 0.0
        self.on_step("download")
        result = Result(points, _count(scan, plan.work), gflops, (time.perf_counter() - started) * 1e3)
        self.cache.report(plan, result.latency_ms)
        return result

    def _scores(self, belief: Belief | None, observation: Observation | None, guessed: Tensor | None) -> Tensor:
        """(voxels, classes): the network's where it ran, and the memory's elsewhere."""
        if observation is None:
            assert belief is not None
            scores = belief.scores
        else:
            scores = (
                self.attention(belief, observation) if belief and self.settings.memory else observation.probabilities
            )
            if belief and len(scores) < len(observation.scan.pyramid[0]):
                scores = belief.scores.index_copy(0, observation.voxels, scores)
        return belief.guess(scores, guessed) if belief and guessed is not None and len(guessed) else scores

    def compute(self, scan: Scan, work: Work) -> Output:
        features = scan.features(work.inputs)
        self.on_step("features")
        coord = scan.coord if self.network.spec.rope_input == "coord" else None
        return Forward(self.network, self.backend, scan.pyramid, features, coord, self.on_step)(work)

    def _locate(self, scan: Scan) -> Places | None:
        """The scan's place in the world, if anything is to be carried between frames."""
        if scan.frame.pose is None or not (self.settings.stages or self._remembers):
            return None
        self.poses.see(scan.frame)
        if self.map and not self.timeline.reaches(scan):
            self.timeline.flush()
            self.timeline.anchor = self.mapper.move(scan)
        elif not self.timeline.reaches(scan):
            logger.warning("frame %s is too far from where the sequence began, so it starts a new one", scan.frame.name)
            self.reset()
        places = self.timeline.advance(scan)
        self.mapper.follow(scan, self.timeline.anchor)
        # While the frames do not overlap, keeping them would only cost time.
        return places if self.map or self.timeline.breaks < 2 else None


def _count(scan: Scan, work: Work | None) -> tuple[StageCount, ...]:
    if work is None:
        return tuple(StageCount(len(level), 0, 0) for level in scan.pyramid)
    return tuple(StageCount(len(s.level), len(s.computed), len(s.hits.tokens) if s.hits else 0) for s in work.encoder)
