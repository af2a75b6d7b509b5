"""The quantized layers of a checkpoint. Tensors say what a layer is, and the config how it runs."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mxfp4_linear.checkpoints.encodings import RUNTIME_SCALE_NAMES, Encoding, fp8, integer, nvfp4
from mxfp4_linear.checkpoints.encodings.mxfp4 import Mxfp4
from mxfp4_linear.checkpoints.encodings.scales import Block
from mxfp4_linear.checkpoints.files.checkpoint import (
    CONFIG_FILE,
    INDEX_FILE,
    Checkpoint,
    Location,
    read_config,
    weight_files,
)
from mxfp4_linear.checkpoints.files.hub import local_path
from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor, reading
from mxfp4_linear.checkpoints.float_layer import FloatLayer, check_finite
from mxfp4_linear.checkpoints.formats import (
    Quantization,
    Setting,
    check_rotation_matrix,
    read_quantization,
    torchao,
)
from mxfp4_linear.checkpoints.formats.rotation import QUARK_MATRIX
from mxfp4_linear.checkpoints.members import (
    SCALES_OF_CODES,
    codes_name,
    is_quantized,
    members_by_layer,
)
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, FLOAT_DTYPES, quantize, quantize_tokens
from mxfp4_linear.operation import FP8, SCHEMES, Operation
from mxfp4_linear.recipe.names import child_name, summarize


class LayerTensors(NamedTuple):
    """The arguments of `MXFP4Linear.from_packed`. `scheme` is None where no config gives one.

    Under the scheme `fp8`, `packed` is the bytes of E4M3 values, and `scales` is float32 `[N, 1]`.
    """

    packed: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None
    scheme: str | None
    rotate: bool
    input_scale: torch.Tensor | None = None  # float32 [1], where the checkpoint fixes it


def round_to_nearest(weight: torch.Tensor, operation: Operation) -> LayerTensors:
    if operation.scheme is FP8:
        values, scales = quantize_tokens(weight)  # a row is rounded as a token is
        return LayerTensors(values.view(torch.uint8), scales, None, FP8.name, False)
    codes = quantize(weight, rotate=operation.rotate)
    return LayerTensors(*codes, None, operation.scheme.name, operation.rotate)


@dataclass(frozen=True)
class StoredLayer:
    """An MXFP4 layer on disk."""

    name: str
    encoding: Mxfp4
    bias: StoredTensor | None
    scheme: str | None
    rotate: bool
    input_scale: StoredTensor | None
    tensor_names: set[str]  # the checkpoint's tensors that hold it, which experts may share

    @property
    def shape(self) -> tuple[int, int]:
        return self.encoding.shape

    def read(self, device: torch.device | str = "cpu") -> LayerTensors:
        with naming(self.name):
            packed, scales = (tensor.to(device) for tensor in self.encoding.read(0, self.shape[0]))
            bias = check_finite(self.bias.read()).to(device) if self.bias else None
        scale = self.read_input_scale(device)
        return LayerTensors(packed, scales, bias, self.scheme, self.rotate, scale)

    def read_input_scale(self, device: torch.device | str = "cpu") -> torch.Tensor | None:
        with naming(self.name):
            return _read_input_scale(self.input_scale).to(device) if self.input_scale else None


class QuantizedCheckpoint:
    """Sorts a checkpoint's tensors into layers, and checks each against the config."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        config = checkpoint.quantization_config
        with naming(str(checkpoint.folder / CONFIG_FILE)):
            self.quantization: Quantization | None = read_quantization(config) if config else None
        self.members = members_by_layer(checkpoint, self._is_stated_as_mxfp4)
        self.names = [name for name, members in self.members.items() if is_quantized(members)]
        self.mxfp4_names = [name for name in self.names if codes_name(self.members[name])]

    @classmethod
    def require(cls, checkpoint: Checkpoint) -> "QuantizedCheckpoint":
        """Refuse a checkpoint that holds no MXFP4 layer, or no config to run them by."""
        self = cls(checkpoint)
        if self.quantization is None:
            remedy = "restore it" if self.mxfp4_names else "make one with `mxfp4-linear convert`"
            raise MXFP4Error(
                f"{checkpoint.folder / CONFIG_FILE}: there is no quantization_config, "
                f"so this is not an MXFP4 checkpoint; {remedy}"
            )
        if not self.mxfp4_names and self.names:
            kinds = " and ".join(sorted(set(map(self._kind_of, self.names))))
            raise MXFP4Error(
                f"{checkpoint.folder}: no layer is stored as MXFP4, but as {kinds}; "
                "make an MXFP4 checkpoint of it with `mxfp4-linear convert`"
            )
        if not self.mxfp4_names:
            raise MXFP4Error(
                f"{checkpoint.folder}: no layer is stored as MXFP4, though there is a "
                "quantization_config; save it compressed, or run `mxfp4-linear convert`"
            )
        rotation = self.quantization.rotation
        if rotation and not any(map(rotation.applies_to, self.members)):
            raise MXFP4Error(
                f"{checkpoint.folder / CONFIG_FILE}: the rotation {rotation.name!r} "
                f"targets {summarize(rotation.targets)}, which matches no stored layer"
            )
        return self

    @property
    def notes(self) -> list[str]:
        """The ways in which the model runs otherwise here than its config asks."""
        notes = list(self.quantization.notes) if self.quantization else []
        decoded = set(self.names) - set(self.mxfp4_names)
        if others := [name for name in decoded if not self.runs_in_fp8(name)]:
            kinds = " and ".join(sorted(set(map(self._kind_of, others))))
            notes.append(
                f"its {kinds} layers are decoded to bfloat16, and their inputs are not quantized"
            )
        return notes

    def layer(self, name: str) -> StoredLayer | FloatLayer:
        """Describe one of `names`: an MXFP4 layer, or one that has to be decoded."""
        members = self.members[name]
        with naming(name or "the layer"):
            if codes := codes_name(members):
                return self._mxfp4_layer(name, codes)
            encoding = self._encoding(name)
            self._check_members(name, encoding, *RUNTIME_SCALE_NAMES)
            return FloatLayer(name, encoding.tensors[0], encoding, members.get("bias"))

    def runs_in_fp8(self, name: str) -> bool:
        """Whether it is what `FP8Linear` computes. Any other FP8 layer is decoded."""
        settings = self._settings(name, mxfp4=False)
        if not (self._is_fp8(name) and settings and all(each.by_token for each in settings)):
            return False
        with suppress(MXFP4Error):  # reading the layer says what is wrong
            encoding = self._encoding(name)
            return isinstance(encoding, fp8.Fp8) and encoding.is_by_row and not self.rotates(name)
        return False

    def rotates(self, name: str) -> bool:
        return self._rotation_tensor(name) is not None

    def rotation_tensors(self) -> list[str]:
        matrices = (
            (members, self._rotation_tensor(name)) for name, members in self.members.items()
        )
        return [
            members[matrix].name for members, matrix in matrices if matrix and matrix in members
        ]

    def declared_blocks(self, name: str) -> list[Block]:
        """What the config lets a scale cover in this layer, which is not MXFP4."""
        return [setting.block for setting in self._settings(name, mxfp4=False) if setting.block]

    def _is_stated_as_mxfp4(self, name: str) -> bool:
        return self.quantization is not None and self.quantization.precision_of(name) in SCHEMES

    def _kind_of(self, name: str) -> str:
        is_nvfp4 = nvfp4.is_nvfp4(self.members[name])
        return "FP8" if self._is_fp8(name) else "NVFP4" if is_nvfp4 else "integer"

    def _settings(self, name: str, mxfp4: bool) -> list[Setting]:
        """Return the layer's setting, or all that it could have.

        Targets can be classes or renamed modules, which matter only if they disagree.
        """
        if self.quantization is None or self.quantization.excludes(name):
            return []
        if setting := self.quantization.setting_of(name):
            return [setting]
        return [s for s in self.quantization.settings if (s.precision in SCHEMES) == mxfp4]

    def _rotation_tensor(self, name: str) -> str | None:
        """Return the member that records the layer's rotation, if it is rotated."""
        rotation = self.quantization.rotation if self.quantization else None
        if rotation and rotation.applies_to(name):
            return rotation.matrix_name
        # A module's own state has no config, and marks itself under Quark's name.
        mark = self.members.get(name, {}).get(QUARK_MATRIX)
        return QUARK_MATRIX if mark and (mark.shape == (1,) or not self.quantization) else None

    def _is_fp8(self, name: str) -> bool:
        weight = self.members[name].get("weight")
        return weight is not None and weight.dtype in fp8.DTYPES

    def _encoding(self, name: str) -> Encoding:
        members, blocks = self.members[name], self.declared_blocks(name)
        if nvfp4.is_nvfp4(members):
            return nvfp4.Nvfp4.of(members)
        if self._is_fp8(name):
            return fp8.Fp8.of(members["weight"], members.get("weight_scale"), blocks)
        labels = {s.precision for s in self._settings(name, False)} & integer.BITS_OF_LABEL.keys()
        dtypes = {member: tensor.dtype for member, tensor in members.items()}
        is_integer = dtypes.get("weight_packed", dtypes.get("weight")) in (torch.int8, torch.int32)
        if is_integer and len(labels) == 1:
            return integer.Integers.of(members, labels.pop(), blocks)
        raise MXFP4Error(
            f"it has the tensors {', '.join(members)}, but no MXFP4 or FP8 weight, "
            "nor an integer one that the config describes"
        )

    def _mxfp4_layer(self, name: str, codes: str) -> StoredLayer:
        members, scales = self.members[name], SCALES_OF_CODES[codes]
        if scales not in members:
            raise MXFP4Error(f"the tensor {child_name(name, scales)} is missing")
        if any("global_scale" in member or member == "weight_scale_2" for member in members):
            raise MXFP4Error("it has a second, global scale, as NVFP4 has, beside MXFP4's scales")
        scheme: str | None
        if codes == torchao.CODES:
            description = self.checkpoint.metadata.get(child_name(name, "weight"))
            (scheme, swizzled), is_static = torchao.read_description(description), False
        else:
            (scheme, is_static), swizzled = self._scheme(name), False
        encoding = Mxfp4(members[codes], members[scales], swizzled)
        if is_static and "input_scale" not in members:
            raise MXFP4Error("the config gives it a static input scale, but input_scale is missing")
        kv_scales = ("output_scale", "k_scale", "v_scale", "q_scale")
        self._check_members(name, encoding, *kv_scales, *["input_scale"] * is_static)
        names = {tensor.name for tensor in members.values()}
        bias, scale = members.get("bias"), members.get("input_scale")
        return StoredLayer(name, encoding, bias, scheme, self.rotates(name), scale, names)

    def _scheme(self, name: str) -> tuple[str | None, bool]:
        """Return the layer's scheme, and whether its input scale is static."""
        has_scale = "input_scale" in self.members[name]
        if self.quantization is None:
            return None, has_scale
        found = {(setting.precision, setting.static) for setting in self._settings(name, True)}
        precision, is_static = found.pop() if len(found) == 1 else ("unquantized", False)
        if precision not in SCHEMES:
            raise MXFP4Error(
                f"it is stored as MXFP4, but the {self.quantization.format_name} config makes it "
                f"{precision}; correct {CONFIG_FILE}"
            )
        return precision, has_scale if is_static is None else is_static

    def _check_members(self, name: str, encoding: Encoding, *allowed: str) -> None:
        """A tensor that went unused (a global scale, a zero point) would change the result."""
        matrix = self._rotation_tensor(name)
        members, used = self.members[name], {tensor.name for tensor in encoding.tensors}
        if matrix == QUARK_MATRIX and matrix not in members:
            raise MXFP4Error(f"the config rotates it, but its {matrix} is missing")
        for member, tensor in members.items():
            if member == matrix:
                values = tensor.read()
                is_mark = tensor.spec == (torch.uint8, (1,))
                if not (values.is_meta or (is_mark and values.item() == BLOCK_SIZE)):
                    check_rotation_matrix(values)
            elif member == "bias":
                _check_bias(tensor, encoding.shape[0])
            elif tensor.name not in used and member not in (*allowed, "weight_shape"):
                raise MXFP4Error(
                    f"the tensor {member} belongs to a format or rotation "
                    "which the config does not describe and which cannot run here"
                )


def read_layer(path: Location, prefix: str = "") -> LayerTensors:
    """Read one MXFP4 layer from a safetensors file, a checkpoint folder or a hub name."""
    stored = open_file_or_folder(path)
    prefix = prefix.removesuffix(".")
    layer = stored.layer(prefix) if prefix in stored.names else None
    if not isinstance(layer, StoredLayer):
        found = stored.mxfp4_names
        fault = "is not stored as MXFP4" if prefix in stored.members else "is not there"
        raise MXFP4Error(
            f"{path}: the layer {prefix!r} {fault}; "
            + (f"its MXFP4 layers are {summarize(found)}" if found else "it has no MXFP4 layers")
        )
    return layer.read()


def open_file_or_folder(location: Location) -> QuantizedCheckpoint:
    path = local_path(location)
    with reading(path):
        is_file = not path.is_dir() and (path.exists() or path.suffix == ".safetensors")
    if not is_file:
        return QuantizedCheckpoint(Checkpoint.open(location))
    config = read_config(path.parent) if path.with_name(CONFIG_FILE).exists() else {}
    # A layer's tensors may lie in two shards.
    shards = weight_files(path.parent) if path.with_name(INDEX_FILE).exists() else []
    return QuantizedCheckpoint(Checkpoint.from_files(shards if path in shards else [path], config))


def _check_bias(bias: StoredTensor, n: int) -> None:
    if bias.shape != (n,):
        raise MXFP4Error(f"the bias has shape {list(bias.shape)}, not [{n}]")
    if bias.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise MXFP4Error(
            f"the bias has dtype {bias.dtype}, which is not a float of 16 bits or more"
        )
    check_finite(bias.read())


def _read_input_scale(stored: StoredTensor) -> torch.Tensor:
    if math.prod(stored.shape) != 1 or stored.dtype not in FLOAT_DTYPES:
        raise MXFP4Error(f"input_scale is {stored.dtype} {list(stored.shape)}, not one float")
    scale = stored.read().float().view(1)
    if not 0 < scale.item() < math.inf:
        raise MXFP4Error(f"input_scale is {scale.item()}, not positive and finite; calibrate again")
    return scale
