"""What a model is, apart from its weights."""

from dataclasses import dataclass
from math import ceil
from typing import Literal

Feature = Literal["coord", "color", "normal", "strength"]
FEATURE_WIDTHS: dict[Feature, int] = {"coord": 3, "color": 3, "normal": 3, "strength": 1}
Order = Literal["z", "z-trans", "hilbert", "hilbert-trans"]


@dataclass(frozen=True)
class StageSpec:
    """The blocks of one encoder or decoder stage."""

    width: int
    blocks: int
    heads: int = 1
    conv: bool = False
    attention: bool = False
    patch_size: int = 1024
    rope_base: float | None = None


@dataclass(frozen=True)
class NetworkSpec:
    """The arithmetic of a backbone and its head. Each stage halves the resolution of the one before."""

    in_channels: int
    classes: int
    encoder: tuple[StageSpec, ...]
    # Finest stage first, and one fewer than the encoder. Empty: a linear head on all encoder stages.
    decoder: tuple[StageSpec, ...]
    orders: tuple[Order, ...] = ("z", "z-trans", "hilbert", "hilbert-trans")
    mlp_ratio: float = 4
    # The stem's kernel size; 1 is a Linear.
    stem_size: int = 5
    # The norm of the stem, pooling and unpooling.
    norm: Literal["batch", "layer"] = "batch"
    # RoPE takes the stage's integer grid coordinates, or the mean-pooled float coordinates.
    rope_input: Literal["grid", "coord"] = "grid"
    # Curve depth: bit_length(max + 1) of each stage, or stage 0's bit_length(max + 1) or
    # bit_length(max) less the stage's number.
    curve_depth: Literal["stage", "root", "root-tight"] = "stage"
    # PTv3: a decoder stage's first convolution reads the skip projection without the upsampled term.
    decoder_conv_reads_skip: bool = False
    # PTv3 up to Pointcept 1.5.1: later convolutions read the previous block's MLP output.
    conv_reads_mlp: bool = False


@dataclass(frozen=True)
class Preprocessing:
    """How points became the network's input in training."""

    features: tuple[Feature, ...]
    # In scaled units; `voxel_size` is in metres.
    grid_size: float
    scale: float = 1.0
    # Indoor models see a centred z-up world. The others see the sensor's (or vehicle's) own frame.
    centred: bool = True
    vehicle_frame: bool = False
    # What colours 0 and 255 become.
    color_range: tuple[float, float] = (0.0, 1.0)
    # (x, y, z low, x, y, z high) in metres; points outside are clamped, not dropped.
    clamp: tuple[float, float, float, float, float, float] | None = None
    # Features that the model was also trained without: zeros stand in when a stream lacks them.
    optional: tuple[Feature, ...] = ()
    # Features that were always zero in training.
    blank: tuple[Feature, ...] = ()

    @property
    def voxel_size(self) -> float:
        return self.grid_size / self.scale

    def usual_tokens(self, level: int) -> int:
        """Of a 640x480 camera in a room, or a spinning LiDAR of 32 to 64 beams."""
        if self.centred:  # a surface has nearly four times fewer cells at each level
            return ceil(19_000 * (0.02 / self.voxel_size) ** 2 / 3.6**level)
        return ceil(45_000 / 1.9**level)


@dataclass(frozen=True)
class ModelSpec:
    name: str
    network: NetworkSpec
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
