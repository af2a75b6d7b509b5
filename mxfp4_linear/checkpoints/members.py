"""Sorts a checkpoint's tensors into layers, in one spelling whichever format holds them.

Packed experts come out one by one, each projection apart, as views into the file.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from mxfp4_linear.checkpoints.encodings import fp8, mxfp4
from mxfp4_linear.checkpoints.encodings.nvfp4 import is_nvfp4
from mxfp4_linear.checkpoints.encodings.scales import EXPONENT_DTYPES
from mxfp4_linear.checkpoints.files import limits
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.checkpoints.formats import WRITERS, torchao
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.recipe.architectures import EXPERT_NAME, experts_form
from mxfp4_linear.recipe.names import child_name

Members = dict[str, StoredTensor]  # a layer's tensors, by the last part of their names

SCALES_OF_CODES = {tool.CODES: tool.SCALES for tool in (*WRITERS.values(), torchao)}
_ROTATION_SUFFIXES = ("_input", "_output")
_QUANTIZED_DTYPES = (*mxfp4.DTYPES, *fp8.DTYPES, torch.int8)
_OTHER_SCALE_NAMES = ("weight_scale_inv", "scale")  # both multiply, whatever the first one says
_WHOLE_LAYER_MEMBERS = ("input_scale", "output_scale", "input_rotation")


def members_by_layer(checkpoint: Checkpoint, is_mxfp4: Callable[[str], bool]) -> dict[str, Members]:
    """`is_mxfp4` tells what the config makes a layer."""
    config = checkpoint.text_config
    layers: dict[str, Members] = {}
    for name, members in _by_parent(checkpoint.tensors).items():
        with naming(name):
            if any(member.endswith("_proj_blocks") for member in members):
                layers |= _gpt_oss_experts(name, members)
            elif (
                name.endswith(".gate_up_proj")
                and EXPERT_NAME.fullmatch(name)
                and codes_name(members)
            ):
                # Without a config, only gpt-oss's experts have a bias.
                interleaved = experts_form(config).interleaved if config else "bias" in members
                layers |= _gate_and_up(name.removesuffix(".gate_up_proj"), members, interleaved)
            else:
                layers[name] = _respelled(members, partial(is_mxfp4, name))
    return layers


def codes_name(members: Members) -> str | None:
    """Return the member that holds MXFP4 codes."""
    names = (name for name in SCALES_OF_CODES if name in members and not is_nvfp4(members))
    return next((name for name in names if members[name].dtype in mxfp4.DTYPES), None)


def is_quantized(members: Members) -> bool:
    """Any sign counts, so that a layer with a tensor missing is refused rather than passed over."""
    signs = {*SCALES_OF_CODES, *SCALES_OF_CODES.values(), "weight_scale_inv", "qweight"} - {
        "weight"
    }
    return not signs.isdisjoint(members) or any(
        tensor.dtype in _QUANTIZED_DTYPES and name not in ("bias", "masked_bias")
        for name, tensor in members.items()
        if name == "weight" or len(tensor.shape) == 3
    )


def halves(rows: int, interleaved: bool) -> dict[str, range]:
    """Return the rows of each projection in a merged gate and up weight."""
    if interleaved:
        return {"gate_proj": range(0, rows, 2), "up_proj": range(1, rows, 2)}
    return {"gate_proj": range(rows // 2), "up_proj": range(rows // 2, rows)}


def _by_parent(tensors: Mapping[str, StoredTensor]) -> dict[str, Members]:
    layers: dict[str, Members] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, _, member = name.rpartition(".")
        owner, _, child = layer.rpartition(".")
        is_rotation = child.endswith(_ROTATION_SUFFIXES) and any(
            child_name(owner, codes) in tensors for codes in SCALES_OF_CODES
        )
        if is_rotation:
            layer, member = owner, f"{child}.{member}"
        layers[layer][member] = tensor
    return layers


def _respelled(members: Members, is_mxfp4: Callable[[], bool]) -> Members:
    weight = members.get("weight")
    if weight is None or weight.dtype not in _QUANTIZED_DTYPES:
        return members
    for other in _OTHER_SCALE_NAMES:
        if other in members and "weight_scale" not in members:
            members["weight_scale"] = members.pop(other)
    scales = members.get("weight_scale")
    if weight.dtype == torch.int8 and scales and (scales.dtype in EXPONENT_DTYPES or is_mxfp4()):
        members["weight"] = replace(weight, dtype=torch.uint8)  # as labs store codes
    return members


def _gpt_oss_experts(block: str, stacks: Members) -> Iterator[tuple[str, Members]]:
    for projection in ("gate_up_proj", "down_proj"):
        codes, scales, bias = (
            stacks.pop(f"{projection}_{m}", None) for m in ("blocks", "scales", "bias")
        )
        if codes is None or scales is None:
            raise MXFP4Error(
                f"the tensor {projection}_{'scales' if codes else 'blocks'} is missing"
            )
        fits = len(scales.shape) == 3 and codes.shape == (*scales.shape, BLOCK_SIZE // 2)
        if not (fits and codes.spec.nbytes) or (bias and bias.shape != scales.shape[:2]):
            shapes = ", ".join(str(list(t.shape)) for t in (codes, scales, bias) if t)
            raise MXFP4Error(
                f"the tensors of {projection} have shapes {shapes}, "
                "not [E, N, K/32, 16], [E, N, K/32] and [E, N]"
            )
        count, n, blocks = scales.shape
        limits.check_experts(count)
        codes = codes.reshape(count, n, blocks * BLOCK_SIZE // 2)
        tensors = {"weight": codes, "weight_scale": scales} | ({"bias": bias} if bias else {})
        for index in range(count):
            expert, members = (
                child_name(block, str(index)),
                {m: t.item(index) for m, t in tensors.items()},
            )
            if projection == "down_proj":
                yield f"{expert}.{projection}", members
            else:
                yield from _gate_and_up(expert, members, interleaved=True)
    if stacks:
        raise MXFP4Error(f"the tensor {min(stacks)} is no part of gpt-oss's format")


def _gate_and_up(expert: str, merged: Members, interleaved: bool) -> Iterator[tuple[str, Members]]:
    by_row = {m: t for m, t in merged.items() if m not in _WHOLE_LAYER_MEMBERS and "." not in m}
    heights = {tensor.shape[0] if tensor.shape else 1 for tensor in by_row.values()}
    if len(heights) > 1 or min(heights) % 2:
        raise MXFP4Error(
            f"tensors of {sorted(heights)} rows do not make one gate and one up weight"
        )
    for projection, rows in halves(heights.pop(), interleaved).items():
        own = {m: tensor.rows(rows.start, rows.stop, rows.step) for m, tensor in by_row.items()}
        yield f"{expert}.{projection}", merged | own
