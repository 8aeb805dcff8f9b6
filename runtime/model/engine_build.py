"""Brings a model's engines in a store up to date: export, build, check."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch

from spacecache.engines.backend import Backend
from spacecache.engines.errors import BackendError, InputError
from spacecache.engines.tensorrt.builder import build_from_onnx, build_from_program, import_torch_tensorrt
from spacecache.engines.tensorrt.executor import Executor, Workspace
from spacecache.engines.tensorrt.export import export_onnx, export_program
from spacecache.engines.tensorrt.library import RTX, TensorRT
from spacecache.engines.tensorrt.store import Design, StoredEngine, digest
from spacecache.runtime.model.engine_check import check_engine
from spacecache.runtime.model.engine_plan import Plan, Recipe, graph_digest
from spacecache.runtime.model.flat_run import FlatRun, Form


@dataclass(frozen=True)
class Outcome:
    engine: StoredEngine
    build_seconds: float | None  # None: the stored engine was kept


class EngineBuild:
    """Hold the store's lock while using it."""

    def __init__(self, plan: Plan, recipe: Recipe, backend: Backend) -> None:
        if recipe.precision == "int8" and not recipe.ranges:
            raise InputError("INT8 takes its ranges from your sensor's data: name one or more streams")
        self.plan, self.store, self.recipe, self.backend = plan, plan.store, recipe, backend
        self.forms = plan.forms(recipe)
        if not self.forms:
            raise InputError(f"{plan.model.spec.name} has no attention blocks, so it needs no engines")
        self._torch_tensorrt = None if recipe.frontend == "onnx" else import_torch_tensorrt(backend.device)

    def save_recipe(self) -> None:
        self.store.write_file(self.plan.recipe_path, self.recipe.encode())

    def remove_unwanted(self) -> None:
        """The model's engines for token counts that the recipe no longer has."""
        for name in set(self.store.names(f"{self.plan.prefix}.*")) - set(map(self.plan.name, self.forms)):
            self.store.remove(name)

    def export(self, form: Form) -> bytes:
        module = FlatRun(form, torch.half, self.recipe.int8_ranges(form.site))
        onnx = export_onnx(module, form.example(torch.half), form.signature(self.forms[form], torch.half))
        self.store.write_file(self.store.onnx_path(self.plan.name(form)), onnx)
        return onnx

    def update(self, tensorrt: TensorRT, form: Form, on_step: Callable[[str], None]) -> Outcome:
        name, design, platform = self.plan.name(form), self._design(form), tensorrt.platform(self.backend.device)
        engine, serialised = self.store.read(name, platform, **asdict(design))
        seconds = None
        if engine.state not in ("current", "unverified"):
            start = time.perf_counter()
            self.store.write(name, self._build(tensorrt, form, on_step), design, platform)
            engine, serialised = self.store.read(name, platform)
            seconds = time.perf_counter() - start
        if engine.state == "unverified" and platform.gpu is not None:
            on_step("comparing with PyTorch")
            engine = self._check(tensorrt, form, engine, serialised)
        return Outcome(engine, seconds)

    def _build(self, tensorrt: TensorRT, form: Form, on_step: Callable[[str], None]) -> bytes:
        device, signature = self.backend.device, form.signature(self.forms[form], torch.half)
        timing_cache = self.store.timing_cache(tensorrt.platform(device))
        on_step("exporting")
        # TensorRT builds for the current device; -1 leaves that alone.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            if self._torch_tensorrt is None:
                return build_from_onnx(tensorrt, self.export(form), signature, timing_cache, on_step)
            self.store.onnx_path(self.plan.name(form)).unlink(missing_ok=True)  # an earlier engine's
            example = [tensor.to(device) for tensor in form.example(torch.half)]
            program = export_program(FlatRun(form, torch.half).to(device), example, signature)
            on_step("building")
            return build_from_program(self._torch_tensorrt, program, signature, timing_cache)

    def _check(self, tensorrt: TensorRT, form: Form, engine: StoredEngine, serialised: bytes) -> StoredEngine:
        assert engine.record is not None
        try:
            executor = Executor(tensorrt, serialised, Workspace(self.backend.device))
        except BackendError as error:
            if tensorrt.name != RTX:
                raise
            return replace(engine, reason=str(error))  # it builds on any machine, and loads on few
        try:
            verdict = check_engine(executor, form, self.forms[form], self.recipe.int8_ranges(form.site), self.backend)
        except torch.cuda.OutOfMemoryError as error:
            most = form.counts(self.forms[form])[2]
            raise BackendError(
                f"no memory to check {most} tokens: name a stream, so that the engines fit it"
            ) from error
        self.store.write_record(engine.name, replace(engine.record, verdict=verdict))
        return self.store.read(engine.name, engine.record.platform)[0]

    def _design(self, form: Form) -> Design:
        return Design(
            weights=self.plan.weights,
            graph=graph_digest(),
            frontend=self.recipe.frontend,
            precision=self.recipe.precision,
            calibration=digest(repr(self.recipe.int8_ranges(form.site)).encode()),
            profile=digest(repr(form.signature(self.forms[form], torch.half).profile).encode()),
        )
