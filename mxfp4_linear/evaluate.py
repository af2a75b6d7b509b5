"""How far a quantized model's predictions are from its source's."""

import math
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from mxfp4_linear.calibration.data.corpus import Corpus, Text
from mxfp4_linear.calibration.data.generation import StageProgress, generate_text, no_progress
from mxfp4_linear.calibration.data.tokens import Encoder, token_sequences
from mxfp4_linear.calibration.methods.sensitivity import layer_losses, logits_of
from mxfp4_linear.calibration.whole_models import float_model, with_named_outputs, working_dtype
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint, Location
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.device import working_device
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.loader.loading import check_causal, load_model, model_config

_SEED = "held out"  # no integer, so that it is never the text that calibration wrote
_WORST_LAYERS = 5
_BLAMING_TOKENS = 1024
_ROWS_AT_ONCE = 128  # each is as wide as the vocabulary


@dataclass(frozen=True)
class Evaluation:
    """The fields are the keys of `mxfp4-linear eval --json`."""

    scheme: str
    tokens: int  # that were predicted: all but the first of each sequence
    perplexity: float
    source_perplexity: float
    mean_kl: float  # KL(source || quantized), in nats
    top1_agreement: float
    worst_layers: dict[str, float]  # the estimated KL of each alone


def evaluate(
    checkpoint: Location,
    against: Location,
    text: Text | None = None,
    *,
    tokens: int,
    context: int,
    column: str | None = None,
    device: torch.device | str | None = None,
    progress: StageProgress = no_progress,
) -> Evaluation:
    """Without `text`, the source writes some."""
    quantized, source = Checkpoint.open(checkpoint), Source(Checkpoint.open(against))
    if source.packed.keys() >= set(QuantizedCheckpoint.require(quantized).names):
        raise MXFP4Error(f"{against} is already quantized; give the model that it was made from")
    source.checkpoint.refuse_adapter("merge it with PEFT's merge_and_unload(), or move it away")
    _check_comparable(quantized, source.checkpoint)
    encoder, sequences = Encoder.of(source.checkpoint), []
    if text is not None:
        sequences = token_sequences(Corpus(text, column, held_out=True), encoder, tokens, context)
        if not sequences:
            raise MXFP4Error(f"{text}: too little text: a prediction needs at least two tokens")

    device = "auto" if device == "auto" else working_device(device)
    model = with_named_outputs(load_model(quantized.folder, device, working_dtype(source, device)))
    reference = float_model(source, device)
    sequences = sequences or generate_text(encoder, tokens, _SEED, progress, reference, context)

    sums = torch.zeros(4, dtype=torch.float64)
    with torch.no_grad():
        for index, ids in enumerate(sequences):
            logits = [logits_of(each, ids)[:-1] for each in (model, reference)]
            for rows in zip(*(t.split(_ROWS_AT_ONCE) for t in (*logits, ids[0, 1:])), strict=True):
                sums += _sum_scores(*rows)
            progress(index + 1, len(sequences), "Evaluating")
    if not sums.isfinite().all():
        raise MXFP4Error("a model gave NaN or Inf; run `mxfp4-linear inspect` on both checkpoints")
    count = sum(ids.numel() - 1 for ids in sequences)
    loss, source_loss, kl, agreement = (sums / count).tolist()
    if max(loss, source_loss) > math.log(sys.float_info.max):
        raise MXFP4Error("a perplexity overflows; run `mxfp4-linear inspect` on both checkpoints")
    scheme, worst = (
        model.config.quantization_config.scheme,
        _worst_layers(reference, model, sequences),
    )
    return Evaluation(scheme, count, math.exp(loss), math.exp(source_loss), kl, agreement, worst)


def _worst_layers(reference: Any, model: Any, sequences: list[torch.Tensor]) -> dict[str, float]:
    try:
        losses = layer_losses(reference, model, sequences, _BLAMING_TOKENS)
    except RuntimeError as error:  # out of memory, or a model that has no backward pass
        cause = str(error).partition("\n")[0]
        warnings.warn(f"cannot tell which layers lose most ({cause})", stacklevel=2)
        return {}
    return dict(list(losses.items())[:_WORST_LAYERS])


def _sum_scores(logits: torch.Tensor, exact: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    ours, theirs = (t.to(logits.device).float().log_softmax(-1) for t in (logits, exact))
    targets = targets.to(logits.device)[:, None]
    probabilities = theirs.exp()
    scores = (
        -ours.gather(1, targets),
        -theirs.gather(1, targets),
        torch.where(probabilities > 0, probabilities * (theirs - ours), 0).sum(-1),
        ours.argmax(-1) == theirs.argmax(-1),
    )
    return torch.stack([score.cpu().double().sum() for score in scores])


def _check_comparable(quantized: Checkpoint, source: Checkpoint) -> None:
    check_causal(source)
    check_causal(quantized)
    ours, theirs = (model_config(checkpoint) for checkpoint in (quantized, source))
    for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers"):
        values = [getattr(config.get_text_config(), key, None) for config in (ours, theirs)]
        if values[0] != values[1]:
            raise MXFP4Error(
                f"{source.folder} is not the source of {quantized.folder}: "
                f"its {key} is {values[1]!r}, not {values[0]!r}"
            )
