"""Stand-ins for what executes engines: ONNX Runtime does the arithmetic, behind TensorRT's own interface."""

import ctypes
import json
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch

from spacecache.engines.backend import Backend
from spacecache.engines.cells import morton
from spacecache.engines.tensorrt import library
from spacecache.engines.tensorrt.export import export_onnx
from spacecache.runtime.geometry.pyramid import Pyramid
from spacecache.runtime.model import engine_build
from spacecache.runtime.model.engine_run import EngineRun
from spacecache.runtime.model.flat_run import FlatRun, Form, TokenProfile, find_runs
from spacecache.runtime.model.forward import Forward
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.network import Network
from spacecache.runtime.model.spec import ModelSpec, NetworkSpec, Preprocessing, StageSpec
from spacecache.runtime.model.work import Hits, Selection, Work

HALF = Backend("cuda", dtype=torch.half)
ANY_PROFILE = TokenProfile(1, 100, 10_000, 50)


def small_model(family="litept", seed=0, patch_size=16):
    """Two levels with random weights. LitePT's has one run of three blocks; PTv3's has a run for each block."""
    torch.manual_seed(seed)
    if family == "litept":
        encoder = (StageSpec(8, 1, conv=True), StageSpec(36, 3, 2, False, True, patch_size, 100.0))
        network = NetworkSpec(6, 5, encoder, (StageSpec(8, 0),), stem_size=3)
    else:
        encoder = (StageSpec(8, 0), StageSpec(32, 2, 2, True, True, patch_size))
        decoder = (StageSpec(16, 1, 2, True, True, patch_size),)
        network = NetworkSpec(6, 5, encoder, decoder, stem_size=3, conv_reads_mlp=True)
    spec = ModelSpec(family, network, Preprocessing(("color", "normal"), 0.2), tuple("abcde"))
    return Model(spec, Network(network).requires_grad_(False))


def session(graph):
    """Without optimisation, which would replace quantised layers by ONNX Runtime's own."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(graph, options)


class OnnxExecutor:
    """Exports a form when it is first called, and runs it in ONNX Runtime."""

    def __init__(self, form, dtype=torch.float, ranges=None):
        self.form, self.dtype, self.ranges, self.session, self.calls = form, dtype, ranges, None, 0

    def accepts(self, inputs):
        return True

    def __call__(self, inputs):
        form, dtype = self.form, self.dtype
        signature = form.signature(ANY_PROFILE, dtype)
        if self.session is None:
            with torch.inference_mode(False):
                self.session = session(export_onnx(FlatRun(form, dtype, self.ranges), form.example(dtype), signature))
        self.calls += 1
        feed = {spec.name: x.to(spec.dtype).numpy() for spec, x in zip(signature.inputs, inputs, strict=True)}
        return [torch.from_numpy(output).to(inputs[0].dtype) for output in self.session.run(None, feed)]


def run_through_onnx(network, dtype=torch.float, ranges=None):
    """Replaces every attention run of a bound network. Returns the executors."""
    executors = []
    for site in list(find_runs(network)):
        forms = {form: OnnxExecutor(form, dtype, ranges) for form in (Form(site, False), Form(site, True))}
        site.blocks.units[site.place] = EngineRun(site, forms)
        executors += forms.values()
    return executors


def case_logits(network, case, hit_share=0.0, backend=None):
    """Logits in input order. With hits, a first pass supplies them as context to every attention stage of a second."""
    backend, cells = backend or Backend(), torch.from_numpy(case["grid_coord"]).int()
    codes, order = morton(cells.T).sort()
    pyramid = Pyramid(codes, cells[order], len(network.stages), backend)
    coord = torch.from_numpy(case["coord"])[order] if "coord" in case else None
    features, whole = torch.from_numpy(case["feat"])[order], Work.whole(pyramid)

    def forward(selections):
        with torch.no_grad():
            return Forward(network, backend, pyramid, features, coord)(Work(selections, whole.decoder))

    output = forward([replace(selection, save=bool(hit_share)) for selection in whole.encoder])
    if hit_share:
        selections, seeded = list(whole.encoder), torch.Generator().manual_seed(0)
        for level, (x, down, *saved) in zip(pyramid, output.entries, strict=True):
            if network.spec.encoder[level.number].attention:
                hit = torch.rand(len(level), generator=seeded) < hit_share
                hits = Hits(level.tokens[hit], (x[hit], down[hit]), torch.cat(saved, 1)[hit])
                selections[level.number] = Selection(level, level.tokens[~hit], hits)
        output = forward(selections)
    return torch.empty_like(output.logits).index_copy_(0, order, output.logits)


def distance(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


class Machine:
    """Makes the CPU pass for a GPU that executes engines. An "engine" is a profile followed by an ONNX graph."""

    def __init__(self, monkeypatch, api):
        self.api, self.gpu, self.builds, self.contexts, self.noise = api, ("Orin (sm_87)", 16), 0, [], 0.0
        self.stream = SimpleNamespace(cuda_stream=7)
        self.tensorrt = library.TensorRT(api.__name__)
        self.tensorrt.runtime = _instance(api.Runtime, deserialize_cuda_engine=self._engine)
        monkeypatch.setattr(library, "_load", lambda name: self.tensorrt)
        monkeypatch.setattr(library, "describe_gpu", lambda device: self.gpu)
        monkeypatch.setattr("spacecache.engines.backend.choose_backend", lambda device: HALF)
        monkeypatch.setattr(engine_build, "build_from_onnx", self._build)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.stream)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)

    def _build(self, tensorrt, graph, signature, timing_cache, on_step):
        self.builds += 1
        return (
            json.dumps({tensor.name: signature.shapes(tensor) for tensor in signature.inputs}).encode() + b"\n" + graph
        )

    def _engine(self, serialised):
        api, (header, graph) = self.api, serialised.split(b"\n", 1)
        profile, runner = json.loads(header), session(graph)
        tensors = {tensor.name: tensor for tensor in (*runner.get_inputs(), *runner.get_outputs())}
        dtypes = {"tensor(float16)": api.DataType.HALF, "tensor(int64)": api.DataType.INT64}

        def create_context(strategy):
            assert strategy == api.ExecutionContextAllocationStrategy.USER_MANAGED
            self.contexts.append(context := _Context(self, runner, profile, tensors))
            return _instance(api.IExecutionContext, **{name: getattr(context, name) for name in _Context.METHODS})

        return _instance(
            api.ICudaEngine,
            num_io_tensors=len(tensors),
            device_memory_size_v2=4096,
            profiling_verbosity=api.ProfilingVerbosity.DETAILED,
            get_tensor_name=lambda index: list(tensors)[index],
            get_tensor_mode=lambda name: api.TensorIOMode.INPUT if name in profile else api.TensorIOMode.OUTPUT,
            get_tensor_dtype=lambda name: dtypes[tensors[name].type],
            get_tensor_profile_shape=lambda name, index: [api.Dims(shape) for shape in profile[name]],
            create_execution_context=create_context,
            create_engine_inspector=lambda: _instance(
                api.EngineInspector, get_engine_information=lambda layout: '{"Layers": ["_gemm_mha_v2_myl2_3"]}'
            ),
        )


class _Context:
    """Sees only shapes and raw addresses, and refuses what TensorRT refuses."""

    METHODS = ("set_input_shape", "get_tensor_shape", "set_tensor_address", "set_device_memory", "execute_async_v3")

    def __init__(self, machine, runner, profile, tensors):
        self.machine, self.runner, self.profile, self.tensors = machine, runner, profile, tensors
        self.shapes, self.addresses, self.memory, self.streams = {}, {}, (0, 0), []
        smallest = runner.run(None, {name: np.zeros(shapes[0], self._dtype(name)) for name, shapes in profile.items()})
        self.widths = {tensor.name: x.shape[1] for tensor, x in zip(runner.get_outputs(), smallest, strict=True)}

    def set_input_shape(self, name, shape):
        least, _, most = self.profile[name]
        self.shapes[name] = shape
        return all(low <= length <= high for low, length, high in zip(least, shape, most, strict=True))

    def get_tensor_shape(self, name):
        return self.machine.api.Dims(self.shapes.get(name) or (self.shapes["x"][0], self.widths[name]))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address != 0

    def set_device_memory(self, address, size):
        self.memory = address, size

    def execute_async_v3(self, stream):
        if self.memory[1] < 4096 or set(self.addresses) != set(self.tensors):
            return False
        self.streams.append(stream)
        outputs = self.runner.run(None, {name: self._array(name) for name in self.profile})
        for tensor, output in zip(self.runner.get_outputs(), outputs, strict=True):
            self._array(tensor.name)[:] = output + self.machine.noise
        return True

    def _dtype(self, name):
        return np.dtype(self.tensors[name].type.removeprefix("tensor(").removesuffix(")"))

    def _array(self, name):
        shape, dtype = tuple(self.get_tensor_shape(name)), self._dtype(name)
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(self.addresses[name])
        return np.frombuffer(memory, dtype).reshape(shape)


def _instance(real_class, **members):
    """Has only `members`, each of which the real class must have."""
    assert not (unknown := set(members) - set(dir(real_class))), unknown
    return SimpleNamespace(**members)
