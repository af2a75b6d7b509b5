"""Calibration of a model that is already in memory, for `quantize_model` and `MXFP4Config`."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from mxfp4_linear.calibration.blocks import Blockwise, advising, blocks_around, device_of
from mxfp4_linear.calibration.data.corpus import Corpus, Text
from mxfp4_linear.calibration.data.sampling import Sampling
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.job import Job, no_progress
from mxfp4_linear.calibration.objective import Objective
from mxfp4_linear.calibration.pipeline import REMEDY, fit_blocks, fitted_blocks, is_kept
from mxfp4_linear.calibration.ranks import ALONE
from mxfp4_linear.calibration.whole_models import ROWS_AT_ONCE
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.linears import is_linear, linear_shape
from mxfp4_linear.model.smoothed import ATTRIBUTE
from mxfp4_linear.model.swap import FittedModel, unstack_around
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME

logger = logging.getLogger(__name__)


@torch.inference_mode(False)  # it takes gradients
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
    if not issubclass(type(model), transformers.PreTrainedModel | transformers.GenerationMixin):
        raise MXFP4Error(f"{type(model).__name__} is not a model of Transformers; {REMEDY}")
    objective = Objective(type(model), _encoder(model, tokenizer), skips_classifier=True)
    if text is None:
        objective.require_causal("calibration=")
    if smooth and any(hasattr(m, "peft_config") or hasattr(m, ATTRIBUTE) for m in model.modules()):
        raise MXFP4Error("the model has an adapter or is smoothed already; leave out smooth=")
    result = FittedModel({}, {}, {})
    if not operations:
        return result
    widest = max(_width(model, path) for path in operations)
    corpus, has_experts = (
        None if text is None else Corpus(text),
        any(map(EXPERT_NAME.fullmatch, operations)),
    )
    sampling = Sampling(objective, corpus, widest, has_experts, tokens, seed)
    job = Job(_blockwise(model, operations), objective)
    vectors = {path: p.dtype for path, p in model.named_parameters() if p.ndim == 1}
    with _evaluating(model), advising(REMEDY):
        sequences = (
            sampling.read()
            if corpus
            else sampling.varied(sampling.generate(no_progress, model, ALONE, ROWS_AT_ONCE[1]))
        )
        checks = fit_blocks(
            job, operations, vectors if smooth else None, sampling.divided(sequences)
        )
    for check in checks:
        logger.info(check)
    for prefix, fitted in fitted_blocks(
        job.store, list(job.model.blocks) if is_kept(checks) else []
    ):
        result.codes.update({f"{prefix}.{name}": fit[:2] for name, fit in fitted.fits.items()})
        result.parameters.update({f"{prefix}.{n}": v for n, v in fitted.parameters.items()})
        result.factors.update({f"{prefix}.{key}": v for key, v in fitted.factors.items()})
    return result


def _blockwise(model: nn.Module, operations: Mapping[str, Operation]) -> Blockwise:
    linears = [path for path, module in model.named_modules() if is_linear(module)]
    if not (blocks := blocks_around(model, [*operations, *linears])):
        raise MXFP4Error(f"{type(model).__name__} has no numbered blocks; {REMEDY}")
    take = partial(_copy_of_block, model, operations)
    return Blockwise(model, blocks, take, device_of(next(iter(blocks.values()))), torch.float32)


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
    return block.requires_grad_(False)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for parameter in trained:
            parameter.requires_grad_()
