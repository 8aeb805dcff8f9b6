"""Measures every candidate on every stream. Each outcome is stored as it comes, so that a sweep can be resumed."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from spacecache.calib.compare.agreement import Overlap, study_overlap, summarise_overlap
from spacecache.calib.compare.figures import Row, summarise
from spacecache.calib.compare.grid import Candidate
from spacecache.calib.compare.measurement import Measurement, Reference, build_segmenter, measure, warm_up
from spacecache.calib.compare.probe import Probe
from spacecache.calib.compare.truth import Truth
from spacecache.engines.backend import Backend, choose_backend
from spacecache.engines.errors import InputError
from spacecache.engines.files import atomic_path
from spacecache.runtime.measure.footage import arrays_of
from spacecache.runtime.model.model import Model
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.stream import Stream

# Raise it when stored outcomes change their form or meaning; a sweep of another version is not resumed.
_VERSION = 1
# The share of the machine's memory that one stream's decoded frames may take.
_FRAME_MEMORY = 0.25
_STUDY = "overlap"

Watch = Callable[[Iterable[Frame], str], Iterable[Frame]]


def eager_backend(device: str) -> Backend:
    """Merging cannot be replayed from graphs or run in engines, so for a fair race nothing is."""
    backend = choose_backend(device, "torch")
    return choose_backend("cpu") if backend.device.type == "cpu" else backend


class Sweep:
    """`candidates` begin with the plain network. With `study`, overlap and Reuse Agreement are measured too.

    Outcomes are stored in a subfolder of `stores` that is named after all they depend on, `circumstances` included.
    """

    def __init__(
        self,
        model: Model,
        backend: Backend,
        streams: Sequence[Stream],
        candidates: Sequence[Candidate],
        study: bool,
        stores: Path,
        circumstances: object,
    ) -> None:
        self.model, self.backend, self.streams, self.study = model, backend, streams, study
        self.truth = Truth(model.class_names, streams[0])
        self.candidates = {candidate.identity(model.spec): candidate for candidate in candidates}
        self.jobs = [*self.candidates, *[_STUDY] * study]
        self.store = stores / self._fingerprint(circumstances)
        self._warm: set[str] = set()

    def pending(self, number: int) -> list[str]:
        """The jobs that have no stored outcome for a stream."""
        return [job for job in self.jobs if not self._path(number, job).exists()]

    def run(self, number: int, watch: Watch) -> None:
        """Does a stream's pending jobs. `watch` gets each pass's frames and its name, to show progress."""
        stream, pending = self.streams[number], self.pending(number)
        if not pending:
            return
        frames, reference = _held(stream, watch), Reference(self.truth, self.model)
        # The others are scored beside the plain network's labels, so it runs again when a stream is resumed.
        for job in dict.fromkeys([self.jobs[0], *pending]):
            title = f"{stream.name}, pass {self.jobs.index(job) + 1} of {len(self.jobs)}"
            if job == _STUDY:
                probe = Probe(self.model, "off", str(self.backend.device), self.backend.name)
                outcome: Any = [asdict(sums) for sums in study_overlap(probe, watch(frames, title), self.truth)]
            else:
                candidate = self.candidates[job]
                if candidate.method not in self._warm:
                    self._warm.add(candidate.method)
                    warm_up(build_segmenter(candidate, self.model, self.backend), frames)
                watched = watch(frames, f"{title} ({candidate.method})")
                outcome = asdict(measure(candidate, self.model, self.backend, watched, self.truth, reference))
                if not np.any(outcome["confusion"]):
                    raise InputError(f"no point of {stream.name} can be scored: leave that stream out")
            if job in pending:
                with atomic_path(self._path(number, job)) as partial:
                    partial.write_text(json.dumps(outcome), encoding="utf-8")

    def row(self, candidate: Candidate) -> Row:
        outcomes = self._outcomes(candidate.identity(self.model.spec))
        return summarise(candidate, [Measurement(**outcome) for outcome in outcomes], self.truth)

    def overlap(self) -> list[Row]:
        outcomes = self._outcomes(_STUDY) if self.study else []
        return summarise_overlap([[Overlap(**sums) for sums in each] for each in outcomes], self.truth.is_labelled)

    def _fingerprint(self, circumstances: object) -> str:
        digest = hashlib.sha256(repr((_VERSION, circumstances, self.model.spec, self.jobs)).encode())
        for weights in self.model.network.parameters():
            digest.update(weights.detach().cpu().numpy().tobytes())
        for stream in self.streams:
            digest.update(repr((stream.name, len(stream))).encode())
            digest.update(b"".join(array.tobytes() for frame in _samples(stream) for array in arrays_of(frame)))
        return digest.hexdigest()

    def _outcomes(self, job: str) -> list[Any]:
        return [json.loads(self._path(n, job).read_text(encoding="utf-8")) for n in range(len(self.streams))]

    def _path(self, stream: int, job: str) -> Path:
        return self.store / f"{stream}-{self.jobs.index(job)}.json"


def _samples(stream: Stream) -> list[Frame]:
    return [stream[index] for index in (0, len(stream) // 2, len(stream) - 1)]


def _held(stream: Stream, watch: Watch) -> Iterable[Frame]:
    """The decoded frames if they fit in memory, and otherwise the stream, which decodes them for each pass."""
    frame_bytes = max(sum(array.nbytes for array in arrays_of(frame)) for frame in _samples(stream))
    room = _FRAME_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return list(watch(stream, f"{stream.name}: decoding")) if frame_bytes * len(stream) <= room else stream
