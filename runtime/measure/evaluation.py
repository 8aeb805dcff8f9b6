"""Everything that `eval` measures of one segmenter."""

from typing import Any

from spacecache.runtime.measure.accuracy import Scorer
from spacecache.runtime.measure.mesh_score import Mesh, MeshScorer
from spacecache.runtime.measure.steadiness import Steadiness
from spacecache.runtime.measure.tally import Tally
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.stream import Stream


class Evaluation:
    """Frames are scored if there is a `labelled` stream to name the classes, and meshes if there is a map."""

    def __init__(self, segmenter: Segmenter, labelled: Stream | None) -> None:
        spec = segmenter.model.spec
        self.segmenter, self.tally, self.steadiness = segmenter, Tally(), Steadiness(spec.preprocessing.voxel_size)
        self.scorer = None if labelled is None else Scorer(spec.class_names, labelled)
        self.mesh_scorer = MeshScorer(spec.class_names) if segmenter.map else None

    def warm_up(self, frame: Frame) -> None:
        """Or whichever segmenter ran first would be charged for what the process does only once."""
        self.segmenter(frame)
        self.segmenter.reset()

    def add(self, frame: Frame) -> None:
        result = self.segmenter(frame)
        self.tally.add(result)
        self.steadiness.add(frame, result)
        if self.scorer:
            self.scorer.add(frame, result)

    def end_stream(self, mesh: Mesh | None) -> None:
        if self.mesh_scorer and mesh:
            self.mesh_scorer.add(self.segmenter.scene, mesh)
        self.segmenter.reset()
        self.steadiness.reset()

    def summary(self) -> dict[str, Any]:
        parts = (self.tally, self.scorer, self.steadiness, self.mesh_scorer)
        return {name: value for part in parts if part for name, value in part.summary().items()}
