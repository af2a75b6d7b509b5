"""How much text calibration uses, drawn from a corpus or written by the model."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mxfp4_linear.calibration.data.corpus import Corpus
from mxfp4_linear.calibration.data.generation import StageProgress, generate_text, hard_wrapped
from mxfp4_linear.calibration.data.tokens import Encoder, token_sequences
from mxfp4_linear.errors import MXFP4Error

_FEWEST_TOKENS = 256
_TOKENS_PER_CHANNEL = 16  # by default, for each input of the widest layer
_DEFAULT_TOKEN_RANGE = (16_384, 262_144)

Write = Callable[[Any], list[torch.Tensor]]  # has the given model write


def calibration_sequences(
    corpus: Corpus | None,
    encoder: Encoder,
    with_model: Callable[[Write], list[torch.Tensor]],
    *,
    widest: int,
    has_experts: bool,
    tokens: int | None,
    seed: int,
    progress: StageProgress,
) -> list[torch.Tensor]:
    """Return `[1, length]` sequences. `with_model` is called only if there is no corpus."""
    if tokens is not None and (not isinstance(tokens, int) or tokens < _FEWEST_TOKENS):
        raise MXFP4Error(f"calibration needs at least {_FEWEST_TOKENS} tokens, not {tokens!r}")
    fewest, most = _DEFAULT_TOKEN_RANGE
    usual = min(max(_TOKENS_PER_CHANNEL * widest, fewest), most)
    if corpus is None:  # writing a token costs more than reading one
        share = 2 if has_experts else 4  # an expert sees only some of the text
        wanted = tokens or max(usual, 2 * fewest) // share
        written = with_model(partial(generate_text, encoder, wanted, seed, progress))
        return hard_wrapped(written, encoder)
    wanted = tokens or usual
    sequences = token_sequences(corpus, encoder, wanted, 512 if wanted < 65_536 else 2048, seed)
    count = sum(ids.numel() for ids in sequences)
    if count < _FEWEST_TOKENS:
        raise MXFP4Error(
            f"{corpus}: too little text: {count} tokens, where calibration needs at least "
            f"{_FEWEST_TOKENS} and does best with {max(wanted, fewest):,}"
        )
    phrases = torch.cat(sequences, dim=1)[0].unfold(0, 4, 1).unique(dim=0)
    if len(phrases) < widest:
        warnings.warn(
            f"{corpus}: {count:,} tokens, in {len(phrases):,} distinct contexts, leave the "
            f"Hessian of a layer with {widest:,} inputs singular; it is damped, which draws "
            "the result towards plain rounding, so more varied text would do better",
            stacklevel=2,
        )
    return sequences
