"""How far a quantized model's predictions are from its source's."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from mxfp4_linear.calibration.backward import NoGradientsError
from mxfp4_linear.calibration.blocks import Blockwise, without_cudnn_attention
from mxfp4_linear.calibration.data.corpus import Corpus, Text
from mxfp4_linear.calibration.data.held_out import answers_to, held_out_text
from mxfp4_linear.calibration.data.tokens import Encoder, token_sequences
from mxfp4_linear.calibration.job import Job, StageProgress, no_progress
from mxfp4_linear.calibration.lazy_models import LazySource, lazy_checkpoint, lazy_dtype
from mxfp4_linear.calibration.methods.sensitivity import layer_losses
from mxfp4_linear.calibration.objective import Objective, Prediction
from mxfp4_linear.checkpoints.adapter import merged_source
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint, Location
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.smoothing_record import RECORD
from mxfp4_linear.device import working_device
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.model.loader.loading import model_class, model_config
from mxfp4_linear.model.loader.quantizer import StoredConfig

_FIGURES = ("perplexity", "source_perplexity", "mean_kl", "top1_agreement", "squared_error")
_WORST_LAYERS = 5
_BLAMING_TOKENS = 1024
_TOKENS_AT_ONCE, _TOKENS_IN_A_PASS = 2048, 32_768  # the second bounds the hidden states held
# Neighbouring tokens are alike, so intervals come from the means of this many runs of them.
_BATCHES, _STUDENTS_T = 16, 2.131


@dataclass(frozen=True)
class Evaluation:
    """The fields are the keys of `mxfp4-linear eval --json`. What a model lacks is None."""

    checkpoint: str
    scheme: str
    tokens: int  # that were predicted: for a causal model, all but the first of each sequence
    perplexity: float | None
    source_perplexity: float | None
    mean_kl: float | None  # KL(source || quantized), in nats
    top1_agreement: float | None
    squared_error: float | None  # of the last hidden states, relative, for a model with no head
    intervals: dict[str, tuple[float, float] | None]  # 95%, by figure; None with too few tokens
    worst_layers: dict[str, float]  # the estimated KL of each alone
    answers: dict[str, str]  # by question
    source_answers: dict[str, str]


@torch.no_grad()
@without_cudnn_attention()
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
    trust_remote_code: bool = False,
) -> list[Evaluation]:
    """All see the same text, a block at a time. Without `text`, the source generates some."""
    *opened, original = (
        replace(Checkpoint.open(each), trusts_code=trust_remote_code)
        for each in (*checkpoints, against)
    )
    source, has_adapter = merged_source(original, adapter)
    for quantized in opened:
        if source.packed.keys() >= set(QuantizedCheckpoint.require(quantized).names):
            raise MXFP4Error(
                f"{against} is already quantized; give the model that it was made from"
            )
        _check_comparable(quantized, source.checkpoint, has_adapter)
    encoder, sequences = Encoder.of(source.checkpoint), []
    with naming(str(source.checkpoint.folder)):
        objective = Objective(model_class(source.checkpoint), encoder)
        if text is None:
            objective.require_causal("--text")
    if text is not None:
        sequences = token_sequences(Corpus(text, column, held_out=True), encoder, tokens, context)
        if not sequences:
            raise MXFP4Error(f"{text}: too little text: a prediction needs at least two tokens")

    own = working_device(None if device == "auto" else device)
    sequences = sequences or held_out_text(source, own, encoder, tokens, context, progress)
    reference = Job(LazySource(source, (), own, own).model, objective, progress=progress)
    questions = questions if objective.is_causal else ()
    source_answers = answers_to(questions, reference.model, encoder)

    def measure(name: Location, checkpoint: Checkpoint) -> Evaluation:
        model, layers = lazy_checkpoint(checkpoint, own, lazy_dtype(source, own))
        scores = _scores(
            replace(reference, model=model), reference, sequences, f"Evaluating {name}"
        )
        figures = {key: mean_and_interval(row, key) for key, row in scores.items()}
        return Evaluation(
            checkpoint=str(name),
            scheme=StoredConfig(checkpoint.quantization_config).scheme,
            tokens=len(next(iter(scores.values()))),
            **{key: figures[key][0] if key in figures else None for key in _FIGURES},
            intervals={key: interval for key, (_, interval) in figures.items()},
            worst_layers=_worst_layers(reference, model, layers, sequences),
            answers=answers_to(questions, model, encoder),
            source_answers=source_answers,
        )

    return [measure(*pair) for pair in zip(checkpoints, opened, strict=True)]


def _scores(
    job: Job, reference: Job, sequences: list[torch.Tensor], stage: str
) -> dict[str, torch.Tensor]:
    """For each figure that the model has, a score for each prediction."""
    batches, found, done = job.batches(sequences, _TOKENS_AT_ONCE), [], 0
    step = max(_TOKENS_IN_A_PASS // batches[0].ids.numel(), 1)
    passes = [batches[start : start + step] for start in range(0, len(batches), step)]
    total = len(passes) * (len(job.model.blocks) + len(reference.model.blocks))
    for some in passes:
        given = [job.probe(sequences), *some]
        with job.stream(given) as ours, reference.stream(given) as exact:
            for model, stream in ((job.model, ours), (reference.model, exact)):
                for prefix in stream:
                    with model.taken(prefix) as block:
                        stream.advance(block)
                    job.progress(done := done + 1, max(total, done), stage)
            found += [batch_scores(ours.result(i), exact.result(i)) for i in range(1, len(given))]
    scores = {key: torch.cat([each[key] for each in found]) for key in found[0]}
    if not all(row.isfinite().all() for row in scores.values()):
        raise MXFP4Error("a model gave NaN or Inf; run `mxfp4-linear inspect` on both checkpoints")
    return scores


def mean_and_interval(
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


def _worst_layers(
    reference: Job, model: Blockwise, layers: list[str], sequences: list[torch.Tensor]
) -> dict[str, float]:
    try:
        losses = layer_losses(
            reference, layers, lambda prefix, _: model.taken(prefix), sequences, _BLAMING_TOKENS
        )
    except NoGradientsError as error:
        warnings.warn(f"cannot tell which layers lose most ({error})", stacklevel=2)
        return {}
    return dict(list(losses.items())[:_WORST_LAYERS])


def batch_scores(ours: Prediction, exact: Prediction) -> dict[str, torch.Tensor]:
    if not exact.are_logits:
        return {"squared_error": ours.losses(exact)}
    agrees = ours.values.argmax(-1) == exact.values.argmax(-1)
    scores = {"mean_kl": ours.losses(exact), "top1_agreement": agrees.flatten().double().cpu()}
    if exact.targets is not None:
        scores |= {"perplexity": ours.surprisals(), "source_perplexity": exact.surprisals()}
    return scores


def _check_comparable(quantized: Checkpoint, source: Checkpoint, has_adapter: bool) -> None:
    match quantized.config.get(RECORD):
        case {"recipe": {"adapter": True}} if not has_adapter:
            warnings.warn(
                f"{quantized.folder} has an adapter merged in; unless {source.folder} has it too, "
                "give it with --adapter",
                stacklevel=2,
            )
    if (kinds := [model_class(each).__name__ for each in (source, quantized)])[0] != kinds[1]:
        raise MXFP4Error(
            f"{source.folder} is not the source of {quantized.folder}: it is a {kinds[0]}, "
            f"not a {kinds[1]}"
        )
    ours, theirs = (model_config(checkpoint) for checkpoint in (quantized, source))
    for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers"):
        values = [getattr(config.get_text_config(), key, None) for config in (ours, theirs)]
        if values[0] != values[1]:
            raise MXFP4Error(
                f"{source.folder} is not the source of {quantized.folder}: "
                f"its {key} is {values[1]!r}, not {values[0]!r}"
            )
