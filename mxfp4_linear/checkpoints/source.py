"""The layers of a checkpoint to quantize, found from names and shapes, without model code."""

import hashlib
from collections.abc import Iterator

from mxfp4_linear.checkpoints.encodings import RUNTIME_SCALE_NAMES, fp8
from mxfp4_linear.checkpoints.files import limits
from mxfp4_linear.checkpoints.files.checkpoint import CONFIG_FILE, Checkpoint
from mxfp4_linear.checkpoints.files.tensor_files import FileVersion
from mxfp4_linear.checkpoints.float_layer import FloatLayer
from mxfp4_linear.checkpoints.formats import read_quantization
from mxfp4_linear.checkpoints.members import halves
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint, StoredLayer
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, FLOAT_DTYPES, rotate_blocks
from mxfp4_linear.recipe.architectures import FLOAT_STACKS, experts_form, is_conv1d_weight
from mxfp4_linear.recipe.selection import (
    EMBEDDING,
    HEAD,
    OUTSIDE,
    ROUTER,
    default_skip_reason,
    is_head,
    is_lookup_table,
)

_ORIGINAL = "start from its bf16, fp16, fp32, FP8, MXFP8, NVFP4 or INT4 release"


class Source:
    """A checkpoint's 2-D weights as `layers`, by the names they will be saved as.

    Any rotation is undone in them. Those that are stored as MXFP4 are also in `stored_mxfp4`, and
    in `packed` for as long as those bytes are their values.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        with naming(str(checkpoint.folder / CONFIG_FILE)):
            _check_config(checkpoint)
        self.files = {*checkpoint.descriptions, *(t.file for t in checkpoint.tensors.values())}
        self._stored = QuantizedCheckpoint(checkpoint)
        self.layers: dict[str, FloatLayer] = {}
        self.packed: dict[str, StoredLayer] = {}
        quantized = set(self._stored.names)
        experts = {name: list(self._unstack(name)) for name in checkpoint.tensors}
        stacks = {layer.stored.name for layers in experts.values() for layer in layers}
        for name, members in self._stored.members.items():
            if own := stacks.intersection(tensor.name for tensor in members.values()):
                self.layers |= {layer.name: layer for stack in own for layer in experts[stack]}
            elif name in quantized:
                self.layers[name] = self._quantized_layer(name)
            elif (
                (weight := members.get("weight")) and len(weight.shape) == 2 and weight.spec.nbytes
            ):
                transposed = is_conv1d_weight(name, checkpoint.text_config)
                self.layers[name] = FloatLayer(name, weight, None, members.get("bias"), transposed)
        self._check_dtypes()
        self.stored_mxfp4 = dict(self.packed)
        for name in filter(self._is_rotated, list(self.layers)):
            self.layers[name] = self.layers[name].changed(lambda rows, _: rotate_blocks(rows))

    def fingerprint(self) -> str:
        """It changes with any file that the model is made from."""
        beside = (*self.checkpoint.side_files(), *self.checkpoint.folder.glob("*.py"))
        files = self.files | {FileVersion.of(path) for path in beside if path.is_file()}
        stamps = sorted((str(file.path.resolve()), file.stamp) for file in files)
        return hashlib.sha256(repr((stamps, self.checkpoint.trusts_code)).encode()).hexdigest()

    def runtime_scales(self) -> list[str]:
        """The tensors that serve only the source's quantization, and so are dropped with it."""
        is_quantized = self._stored.names or self._stored.quantization
        endings = tuple(f"{start}{n}" for n in RUNTIME_SCALE_NAMES for start in (".", "_proj_"))
        return [name for name in self.checkpoint.tensors if is_quantized and name.endswith(endings)]

    def rotation_tensors(self) -> list[str]:
        return self._stored.rotation_tensors()

    def tied_head(self) -> FloatLayer | None:
        """The output head of a model that stores only the embedding which it is tied to."""
        tables = [name for name in self.layers if is_lookup_table(name) and "wpe" not in name]
        names = self.checkpoint.config.get("architectures")
        generates = any(kind in str(names) for kind in ("CausalLM", "LMHead", "ConditionalGen"))
        if any(map(is_head, self.layers)) or len(tables) != 1 or not generates:
            return None
        parts, table = tables[0].split("."), self.layers[tables[0]]
        outer = parts[:-2] if parts[-2:-1] == ["model"] else []
        return FloatLayer(".".join([*outer, HEAD]), table.stored, table.encoding)

    def _is_rotated(self, name: str) -> bool:
        """compressed-tensors rotates by class, which a float tensor does not show."""
        if not self._stored.rotates(name) or self.layers[name].encoding:
            return self._stored.rotates(name)
        if is_lookup_table(name):
            return False
        reason = default_skip_reason(name, BLOCK_SIZE)
        if (
            reason in (EMBEDDING, ROUTER, OUTSIDE)
            and len(self._stored.members[name].keys() - {"bias"}) == 1
        ):
            raise MXFP4Error(
                f"{name}: the config rotates every linear layer, and only the model knows whether "
                "this is one; load it with load_model, and then save or dequantize that"
            )
        return True

    def _check_dtypes(self) -> None:
        for layer in self.layers.values():
            if not layer.encoding and layer.stored.dtype not in FLOAT_DTYPES:
                raise MXFP4Error(
                    f"{layer.stored.name}: {layer.stored.dtype} cannot be converted; "
                    "save the model in float32, or if it is already quantized, " + _ORIGINAL
                )
        # Copied as it is, FP8 would lose the config that says how it is scaled.
        decoded = {name for layer in self.layers.values() for name in layer.tensor_names}
        for name, tensor in self.checkpoint.tensors.items():
            is_scaled = self._stored.quantization or f"{name}_scale" in self.checkpoint.tensors
            if tensor.dtype in fp8.DTYPES and is_scaled and name not in decoded:
                raise MXFP4Error(
                    f"{name}: FP8 of shape {list(tensor.shape)} cannot be converted, as only "
                    "layers and experts can; start from the model's bf16 release"
                )

    def _quantized_layer(self, name: str) -> FloatLayer:
        members = self._stored.members[name]
        weight = members.get("weight")
        if not self._stored.quantization and not (weight and weight.dtype in fp8.DTYPES):
            raise MXFP4Error(
                f"{name}: already quantized, in a way that no config describes; {_ORIGINAL}"
            )
        layer = self._stored.layer(name)
        if is_conv1d_weight(name, self.checkpoint.text_config) and isinstance(layer, FloatLayer):
            raise MXFP4Error(f"{name}: quantized Conv1D weights cannot be converted")
        if isinstance(layer, FloatLayer):
            return layer
        self.packed[name] = layer
        return FloatLayer(name, layer.encoding.codes, layer.encoding, layer.bias)

    def _unstack(self, tensor_name: str) -> Iterator[FloatLayer]:
        """Split a block's 3-D tensors into a layer for each expert and projection.

        That is the form in which engines load quantized experts.
        """
        stacks = next((s for s in FLOAT_STACKS if tensor_name.endswith(s.gate_up)), None)
        if stacks is None:
            return
        tensors, parent = self.checkpoint.tensors, tensor_name.removesuffix(stacks.gate_up)
        gate_up, down = tensors[tensor_name], tensors.get(parent + stacks.down)
        interleaved = experts_form(self.checkpoint.text_config).interleaved
        # Engines load the biases of gpt-oss's experts, and of no others.
        if not (down and down.spec.nbytes) or (
            f"{tensor_name}_bias" in tensors and not interleaved
        ):
            return
        up = tensors.get(parent + stacks.up) if stacks.up else gate_up
        if up is None or up.shape != gate_up.shape:
            return
        per_stack = 1 if stacks.up else 2
        match gate_up.shape, down.shape:
            case (count, rows, columns), shape if shape == (count, columns, rows / per_stack):
                hidden, inner, transposed = columns, rows // per_stack, False
            case (count, rows, columns), shape if shape == (count, columns / per_stack, rows):
                hidden, inner, transposed = rows, columns // per_stack, True
            case _:
                return
        with naming(tensor_name):
            limits.check_experts(count)
        gates, ups = [range(inner)] * 2 if stacks.up else halves(2 * inner, interleaved).values()
        parts = {
            "gate_proj": (gate_up, gates),
            "up_proj": (up, ups),
            "down_proj": (down, range(hidden)),
        }
        for index in range(count):
            for projection, (stack, outputs) in parts.items():
                name = f"{parent}{stacks.experts}.{index}.{projection}"
                with naming(stack.name):
                    yield self._expert(name, stack.name, index, outputs, transposed)

    def _expert(
        self, name: str, stack_name: str, index: int, outputs: range, transposed: bool
    ) -> FloatLayer:
        tensors = self.checkpoint.tensors
        stack, bias, encoding = tensors[stack_name], tensors.get(f"{stack_name}_bias"), None
        if bias:
            if bias.shape != (stack.shape[0], stack.shape[2 if transposed else 1]):
                raise MXFP4Error(f"its bias has shape {list(bias.shape)}, which does not fit it")
            bias = bias.item(index).rows(outputs.start, outputs.stop, outputs.step)
        if stack.dtype in fp8.DTYPES:
            spellings = (f"{stack_name}_{end}" for end in ("scale_inv", "scale", "weight_scale"))
            scales = next(filter(None, map(tensors.get, spellings)), None)
            if scales and scales.shape[:1] == stack.shape[:1]:
                scales = scales.item(index)
            blocks = self._stored.declared_blocks(name)
            blocks = [
                (columns, rows) if transposed else (rows, columns) for rows, columns in blocks
            ]
            encoding = fp8.Fp8.of(stack.item(index), scales, blocks)
        return FloatLayer(name, stack.item(index), encoding, bias, transposed, outputs)


def _check_config(checkpoint: Checkpoint) -> None:
    if not (config := checkpoint.quantization_config):
        return
    try:
        read_quantization(config)
    except MXFP4Error as error:
        raise MXFP4Error(f"the model is already quantized ({error}); {_ORIGINAL}") from None
