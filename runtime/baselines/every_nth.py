"""The plain network on every Nth frame. The frames between take their scores from the scene memory."""

from dataclasses import replace

from spacecache.runtime.cache.keys import Places
from spacecache.runtime.cache.manager import CacheManager, Plan
from spacecache.runtime.cache.settings import Policy, ReuseSettings
from spacecache.runtime.model.model import Model
from spacecache.runtime.scene.belief import Belief
from spacecache.runtime.segmenter import Segmenter


class EveryNth(Segmenter):
    """With `memory` each prediction is blended with the earlier ones, and otherwise it replaces them."""

    def __init__(self, model: Model, period: int, memory: bool, device: str = "auto", backend: str = "auto") -> None:
        super().__init__(model, ReuseSettings("off", memory=True), device, backend)
        self.settings = _KeepsScene(**vars(replace(self.settings, memory=memory)))
        self.cache = _Skipper(self, period)


class _KeepsScene(Policy):
    @property
    def uses_scene(self) -> bool:
        return True


class _Skipper(CacheManager):
    def __init__(self, segmenter: Segmenter, period: int) -> None:
        super().__init__(segmenter.network, segmenter.settings, segmenter.backend)
        self.period, self._to_skip = period, 0

    def clear(self) -> None:
        self._to_skip = 0

    def plan(self, places: Places, belief: Belief | None, interval: float) -> Plan:
        assert belief is not None
        is_known = belief.scores.amax(1) > 0
        if not self._to_skip or not is_known.any():
            self._to_skip = self.period - 1
            return super().plan(places, belief, interval)
        self._to_skip -= 1
        return Plan.from_memory(~is_known)
