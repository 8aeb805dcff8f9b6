"""Which engines a model gets, and the recipe from which they can be built again."""

import json
import re
from dataclasses import asdict, dataclass, field
from functools import cache
from math import ceil
from pathlib import Path

import torch

from spacecache.engines import kernels as torch_kernels
from spacecache.engines.errors import InputError
from spacecache.engines.tensorrt import builder, export, kernels
from spacecache.engines.tensorrt.store import Store, digest
from spacecache.runtime.model import attention, flat_run, layers
from spacecache.runtime.model.flat_run import Form, Site, TokenProfile, find_runs
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.network import Network
from spacecache.runtime.model.spec import Preprocessing

RECIPE_VERSION = 1
RECIPE_SUFFIX = ".recipe.json"


@dataclass(frozen=True)
class Recipe:
    model: str  # a preset or an absolute path
    preset: str | None = None
    frontend: str = "onnx"
    precision: str = "fp16"
    # From the user's streams: by stage, and the largest input of each linear layer that INT8 represents.
    profiles: dict[str, TokenProfile] = field(default_factory=dict)
    ranges: dict[str, float] = field(default_factory=dict)

    def int8_ranges(self, site: Site) -> dict[str, float]:
        """Of the run's linear layers that compute in INT8."""
        measured = self.ranges if self.precision == "int8" else {}
        return {name: measured[name] for name in site.linear_layers if name in measured}

    def encode(self) -> bytes:
        profiles = {stage: profile._asdict() for stage, profile in self.profiles.items()}
        return json.dumps({"version": RECIPE_VERSION} | asdict(self) | {"profiles": profiles}, indent=2).encode()

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        try:
            values = json.loads(path.read_text(encoding="utf-8-sig"))
            if (version := values.pop("version")) != RECIPE_VERSION:
                raise ValueError(f"it has version {version}, and this release reads {RECIPE_VERSION}")
            profiles = {stage: TokenProfile(**counts) for stage, counts in values.pop("profiles").items()}
            return cls(**values, profiles=profiles)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a usable recipe ({error}): delete it and build the model again") from error


class Plan:
    """A model's place in a store. Its files are named `<prefix>.<stage>.<first block>.<form>`."""

    def __init__(self, model: Model, store: Store) -> None:
        self.model, self.store, self.weights = model, store, weights_digest(model.network)
        # The same weights share their engines under whatever name they are loaded.
        known = [path.name.removesuffix(RECIPE_SUFFIX) for path in recipe_paths(store, f"*-{self.weights}")]
        self.prefix = known[0] if known else f"{re.sub(r'[^A-Za-z0-9_]+', '-', model.spec.name)}-{self.weights}"
        self.recipe_path = store.folder / f"{self.prefix}{RECIPE_SUFFIX}"

    def name(self, form: Form) -> str:
        return f"{self.prefix}.{form.name}"

    def forms(self, recipe: Recipe) -> dict[Form, TokenProfile]:
        """A run gets only the forms that its stage's token counts call for."""
        forms = {}
        for site in find_runs(self.model.network):
            profile = recipe.profiles.get(site.stage) or default_profile(self.model.spec.preprocessing, site.level)
            if profile.least <= site.blocks.spec.patch_size:
                forms[Form(site, patched=False)] = profile
            if profile.most > site.blocks.spec.patch_size:
                forms[Form(site, patched=True)] = profile
        return forms


def recipe_paths(store: Store, prefix: str = "*") -> list[Path]:
    return sorted(store.folder.glob(f"{prefix}{RECIPE_SUFFIX}"))


def remove_model(store: Store, recipe_path: Path) -> None:
    for name in store.names(f"{recipe_path.name.removesuffix(RECIPE_SUFFIX)}.*"):
        store.remove(name)
    recipe_path.unlink()


def default_profile(inputs: Preprocessing, level: int) -> TokenProfile:
    typical = inputs.usual_tokens(level)
    return TokenProfile(ceil(typical / 5), typical, 4 * typical, ceil(typical / 2))


def weights_digest(network: Network) -> str:
    """Of all that the engines hold, in the precision in which they hold it."""
    parameters = (parameter for site in find_runs(network) for parameter in site.run.parameters())
    parts = [digest(parameter.detach().to("cpu", torch.half).numpy().tobytes()) for parameter in parameters]
    return digest(repr((network.spec, parts)).encode())


@cache
def graph_digest() -> str:
    """Of the source that decides what an engine computes, so that no upgrade can leave an old graph in use."""
    modules = (attention, layers, flat_run, torch_kernels, kernels, export, builder)
    return digest(b"".join(Path(str(module.__file__)).read_bytes() for module in modules))
