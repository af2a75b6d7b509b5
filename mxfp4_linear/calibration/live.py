"""Calibration of a model that is already in memory, for `quantize_model` and `MXFP4Config`."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from mxfp4_linear.calibration.data.corpus import Corpus, Text
from mxfp4_linear.calibration.data.generation import no_progress
from mxfp4_linear.calibration.data.sampling import calibration_sequences
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.fitting import FittedLayers, fit_blocks
from mxfp4_linear.checkpoints.calibrated import Rescaled
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.linears import linear_shape
from mxfp4_linear.model.smoothed import ATTRIBUTE
from mxfp4_linear.model.swap import FittedModel, unstack_around
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME


@torch.no_grad()
def fit_model(
    model: Any,
    operations: Mapping[str, Operation],
    text: Text | None = None,
    *,
    tokens: int | None = None,
    seed: int = 0,
    tokenizer: Any | None = None,
    smooth: bool = False,
) -> FittedModel:
    """The model is unchanged."""
    can_generate = isinstance(model, transformers.GenerationMixin)
    if not can_generate or model.config.is_encoder_decoder:
        raise MXFP4Error(
            f"{type(model).__name__} is not a causal language model of Transformers, as "
            "calibration needs; quantize it without calibration"
        )
    if smooth and any(hasattr(m, "peft_config") or hasattr(m, ATTRIBUTE) for m in model.modules()):
        raise MXFP4Error("the model has an adapter or is smoothed already; leave out smooth=")
    result = FittedModel({}, {}, {})
    if operations:
        with _evaluating(model):
            sequences = calibration_sequences(
                None if text is None else Corpus(text),
                _encoder(model, tokenizer),
                lambda write: write(model),
                widest=max(_width(model, path) for path in operations),
                has_experts=any(map(EXPERT_NAME.fullmatch, operations)),
                tokens=tokens,
                seed=seed,
                progress=no_progress,
            )
            vectors = {path: p.dtype for path, p in model.named_parameters() if p.ndim == 1}
            take_block = partial(_copy_of_block, model, operations)
            for fitted in fit_blocks(
                model, operations, vectors if smooth else None, sequences, take_block
            ):
                if isinstance(fitted, FittedLayers):
                    parts = (tensor.split(fitted.heights) for tensor in fitted.fit[:2])
                    result.codes.update(zip(fitted.paths, zip(*parts, strict=True), strict=True))
                elif isinstance(fitted, Rescaled):
                    result.parameters[fitted.name] = fitted.values
                else:
                    result.factors[fitted.key] = fitted.values
    return result


def _encoder(model: Any, tokenizer: Any | None) -> Encoder:
    def load() -> Any | None:
        if tokenizer is not None or not model.name_or_path:
            return tokenizer
        try:
            found = transformers.AutoTokenizer.from_pretrained(
                model.name_or_path, trust_remote_code=False
            )
        except Exception:  # the tokenizers library raises bare Exceptions
            return None
        # Without its files, a tokenizer can load with nothing but special tokens.
        return found if len(found) > len(found.added_tokens_decoder) + 1 else None

    return Encoder(model.config, load, "the model's tokenizer was not found; pass tokenizer=")


def _width(model: Any, path: str) -> int:
    if EXPERT_NAME.fullmatch(path):  # perhaps a slice of a stack, and seldom the widest
        return model.config.get_text_config().hidden_size
    return linear_shape(model.get_submodule(path))[1]


def _copy_of_block(model: nn.Module, paths: Iterable[str], prefix: str) -> nn.Module:
    block = copy.deepcopy(model.get_submodule(prefix)).float()
    for path in paths:
        if path.startswith(f"{prefix}."):
            unstack_around(block, path.removeprefix(f"{prefix}."))
    return block


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
