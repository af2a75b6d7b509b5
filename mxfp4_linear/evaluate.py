"""How far a quantized model's predictions are from its source's."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mxfp4_linear.calibration.data.corpus import Corpus, Text
from mxfp4_linear.calibration.data.generation import StageProgress, no_progress
from mxfp4_linear.calibration.data.held_out import answers_to, held_out_text
from mxfp4_linear.calibration.data.tokens import Encoder, token_sequences
from mxfp4_linear.calibration.methods.sensitivity import layer_losses, logits_of
from mxfp4_linear.calibration.whole_models import float_model, with_named_outputs, working_dtype
from mxfp4_linear.checkpoints.adapter import merged_source
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint, Location
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.smoothing_record import RECORD
from mxfp4_linear.device import working_device
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.loader.loading import check_causal, load_model, model_config

_FIGURES = ("perplexity", "source_perplexity", "mean_kl", "top1_agreement")
_WORST_LAYERS = 5
_BLAMING_TOKENS = 1024
_ROWS_AT_ONCE = 128  # each is as wide as the vocabulary
# Neighbouring tokens are alike, so intervals come from the means of this many runs of them.
_BATCHES, _STUDENTS_T = 16, 2.131


@dataclass(frozen=True)
class Evaluation:
    """The fields are the keys of `mxfp4-linear eval --json`."""

    checkpoint: str
    scheme: str
    tokens: int  # that were predicted: all but the first of each sequence
    perplexity: float
    source_perplexity: float
    mean_kl: float  # KL(source || quantized), in nats
    top1_agreement: float
    intervals: dict[str, tuple[float, float] | None]  # 95%, by figure; None with too few tokens
    worst_layers: dict[str, float]  # the estimated KL of each alone
    answers: dict[str, str]  # by question
    source_answers: dict[str, str]


def evaluate(
    checkpoints: Sequence[Location],
    against: Location,
    text: Text | None = None,
    *,
    tokens: int,
    context: int,
    column: str | None = None,
    adapter: Location | None = None,
    questions: Sequence[str] = (),
    device: torch.device | str | None = None,
    progress: StageProgress = no_progress,
) -> list[Evaluation]:
    """All see the same text, one at a time. Without `text`, the source generates some."""
    opened = list(map(Checkpoint.open, checkpoints))
    source, has_adapter = merged_source(Checkpoint.open(against), adapter)
    for quantized in opened:
        if source.packed.keys() >= set(QuantizedCheckpoint.require(quantized).names):
            raise MXFP4Error(
                f"{against} is already quantized; give the model that it was made from"
            )
        _check_comparable(quantized, source.checkpoint, has_adapter)
    encoder, sequences = Encoder.of(source.checkpoint), []
    if text is not None:
        sequences = token_sequences(Corpus(text, column, held_out=True), encoder, tokens, context)
        if not sequences:
            raise MXFP4Error(f"{text}: too little text: a prediction needs at least two tokens")

    device = "auto" if device == "auto" else working_device(device)
    reference = float_model(source, device)
    sequences = sequences or held_out_text(source, reference, encoder, tokens, context, progress)
    source_answers = answers_to(questions, reference, encoder)

    def measure(name: Location, folder: Location) -> Evaluation:
        model = with_named_outputs(load_model(folder, device, working_dtype(source, device)))
        scores = _scores(
            model,
            reference,
            sequences,
            lambda done, total: progress(done, total, f"Evaluating {name}"),
        )
        figures = {
            key: _mean_and_interval(row, key) for key, row in zip(_FIGURES, scores, strict=True)
        }
        return Evaluation(
            checkpoint=str(name),
            scheme=model.config.quantization_config.scheme,
            tokens=scores.shape[1],
            **{key: mean for key, (mean, _) in figures.items()},
            intervals={key: interval for key, (_, interval) in figures.items()},
            worst_layers=_worst_layers(reference, model, sequences),
            answers=answers_to(questions, model, encoder),
            source_answers=source_answers,
        )

    return [measure(name, each.folder) for name, each in zip(checkpoints, opened, strict=True)]


@torch.no_grad()
def _scores(
    model: Any, reference: Any, sequences: list[torch.Tensor], progress: Callable[[int, int], None]
) -> torch.Tensor:
    """Return a row for each of `_FIGURES`, and a column for each predicted token."""
    columns = []
    for index, ids in enumerate(sequences):
        logits = [logits_of(each, ids)[:-1] for each in (model, reference)]
        for rows in zip(*(t.split(_ROWS_AT_ONCE) for t in (*logits, ids[0, 1:])), strict=True):
            columns.append(_token_scores(*rows))
        progress(index + 1, len(sequences))
    if not (scores := torch.cat(columns, dim=1)).isfinite().all():
        raise MXFP4Error("a model gave NaN or Inf; run `mxfp4-linear inspect` on both checkpoints")
    return scores


def _mean_and_interval(
    scores: torch.Tensor, figure: str
) -> tuple[float, tuple[float, float] | None]:
    mean, has_interval = scores.mean(), len(scores) >= 2 * _BATCHES
    batches = torch.stack([batch.mean() for batch in scores.tensor_split(_BATCHES)])
    margin = _STUDENTS_T * batches.std() / math.sqrt(_BATCHES) if has_interval else 0.0
    values = torch.stack((mean, (mean - margin).clamp(min=0), mean + margin))
    values = values.exp() if figure.endswith("perplexity") else values
    if not values.isfinite().all():
        raise MXFP4Error("a perplexity overflows; run `mxfp4-linear inspect` on both checkpoints")
    middle, low, high = values.clamp(max=1 if figure == "top1_agreement" else math.inf).tolist()
    return middle, (low, high) if has_interval else None


def _worst_layers(reference: Any, model: Any, sequences: list[torch.Tensor]) -> dict[str, float]:
    try:
        losses = layer_losses(reference, model, sequences, _BLAMING_TOKENS)
    except RuntimeError as error:  # out of memory, or a model that has no backward pass
        cause = str(error).partition("\n")[0]
        warnings.warn(f"cannot tell which layers lose most ({cause})", stacklevel=2)
        return {}
    return dict(list(losses.items())[:_WORST_LAYERS])


def _token_scores(logits: torch.Tensor, exact: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    ours, theirs = (t.to(logits.device).float().log_softmax(-1) for t in (logits, exact))
    targets = targets.to(logits.device)[:, None]
    probabilities = theirs.exp()
    scores = (
        -ours.gather(1, targets),
        -theirs.gather(1, targets),
        torch.where(probabilities > 0, probabilities * (theirs - ours), 0).sum(-1),
        ours.argmax(-1) == theirs.argmax(-1),
    )
    return torch.stack([score.cpu().double().flatten() for score in scores])


def _check_comparable(quantized: Checkpoint, source: Checkpoint, has_adapter: bool) -> None:
    match quantized.config.get(RECORD):
        case {"recipe": {"adapter": True}} if not has_adapter:
            warnings.warn(
                f"{quantized.folder} has an adapter merged in; unless {source.folder} has it too, "
                "give it with --adapter",
                stacklevel=2,
            )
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
