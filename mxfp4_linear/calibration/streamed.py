"""Calibration while converting: the source's weights are read a block at a time."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import torch

from mxfp4_linear import __version__
from mxfp4_linear.calibration.blocks import HOST, advising, gpu_memory
from mxfp4_linear.calibration.data.corpus import Corpus, Text
from mxfp4_linear.calibration.data.sampling import CalibrationText, Sampling
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.job import Job, StageProgress, no_progress
from mxfp4_linear.calibration.layers import FittedBlock
from mxfp4_linear.calibration.lazy_models import LazySource
from mxfp4_linear.calibration.memory import memory_needed
from mxfp4_linear.calibration.methods.gptq import Fit
from mxfp4_linear.calibration.objective import Objective
from mxfp4_linear.calibration.pipeline import REMEDY, Check, fit_blocks, fitted_blocks, is_kept
from mxfp4_linear.calibration.store import Store
from mxfp4_linear.calibration.whole_models import generated_by_best_model
from mxfp4_linear.checkpoints.calibrated import (
    Calibrated,
    CalibratedLayer,
    Rescaled,
    SmoothingFactors,
)
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.checkpoints.float_layer import FloatLayer
from mxfp4_linear.checkpoints.smoothing_record import is_smoothed
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import MXFP4_BITS
from mxfp4_linear.model.loader.loading import model_class
from mxfp4_linear.model.loader.rearranging import Placed, scatter
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME

_TEXT_OPTION, _TEXT_KEY = "--calibration", "text"
_ROOM_TO_SPARE = 1.5


class Calibration:
    """The `calibrator` of one conversion. Without `text`, the model writes its own."""

    def __init__(
        self,
        text: Text | None = None,
        tokens: int | None = None,
        seed: int = 0,
        column: str | None = None,
        progress: StageProgress = no_progress,
        smooth: bool = False,
        store: Store | None = None,
    ) -> None:
        self.corpus = None if text is None else Corpus(text, column)
        self.tokens, self.seed, self.progress, self.smooth = tokens, seed, progress, smooth
        self.store = store or Store()
        self.settings: dict[str, object] = {}  # more that decide the work, by the users' names
        self.checks: list[Check] = []
        self._text: CalibrationText | None = None

    def objective(self, plan: ConversionPlan) -> Objective:
        """Also refuses all that can be, before any work."""
        checkpoint = plan.source.checkpoint
        if self.smooth and is_smoothed(checkpoint.config):
            raise MXFP4Error(f"{checkpoint.folder} is smoothed; leave out --smooth")
        if not plan.quantized:
            plan.refuse_as_idle()
        kind, encoder = model_class(checkpoint), Encoder.of(checkpoint)
        with naming(str(checkpoint.folder)):
            objective = Objective(kind, encoder, skips_classifier=True)
            if self.corpus is None:
                objective.require_causal(_TEXT_OPTION)
        return objective

    def sampling(self, plan: ConversionPlan) -> Sampling:
        widest = max(layer.shape[1] for layer in plan.rounded.values())
        has_experts = any(map(EXPERT_NAME.fullmatch, plan.rounded))
        return Sampling(
            self.objective(plan), self.corpus, widest, has_experts, self.tokens, self.seed
        )

    def text(self, plan: ConversionPlan, device: torch.device) -> CalibrationText:
        """The first call also begins the work, or takes it up again."""
        if self._text is None:
            sampling, store = self.sampling(plan), self.store
            sequences = store.ranks.from_first(sampling.read) if self.corpus else []
            weights = sum(math.prod(layer.shape) for layer in plan.rounded.values())
            written = sum(spec.nbytes for spec in plan.specs().values())
            store.begin(self._settings(plan, sequences), written + int(weights * MXFP4_BITS / 8))
            if stored := store.get(_TEXT_KEY):
                sequences = [stored[key] for key in sorted(stored, key=int)]
            elif not sequences:
                generate = partial(sampling.generate, self.progress)
                with advising(f"give text with {_TEXT_OPTION}"):
                    sequences = sampling.varied(
                        generated_by_best_model(
                            plan.source, device, store.ranks, generate, _TEXT_OPTION
                        )
                    )
                store.put(_TEXT_KEY, {str(number): ids for number, ids in enumerate(sequences)})
            self._text = sampling.divided(sequences)
        return self._text

    def source(self, plan: ConversionPlan, device: torch.device) -> LazySource:
        """A GPU with room to spare also holds the hidden states, the embeddings and the head."""
        needed = memory_needed(self.sampling(plan), plan, device.type)
        wanted = _ROOM_TO_SPARE * (needed.device + needed.host)
        has_room = device.type == "cuda" and wanted < gpu_memory(device)
        home = device if has_room else HOST
        return LazySource(plan.source, plan.rounded, home, device, torch.float32)

    def job(self, plan: ConversionPlan, source: LazySource) -> Job:
        has_room = source.home.type == "cuda"
        return Job(source.model, self.objective(plan), self.store, self.progress, has_room)

    def __call__(self, plan: ConversionPlan, device: torch.device) -> Iterator[Calibrated]:
        """Do all the work, and return what the first rank is to write."""
        text = self.text(plan, device)
        source = self.source(plan, device)
        vectors = {
            f"{path}.{name.rpartition('.')[2]}": name
            for name, tensor in plan.copied.items()
            if len(tensor.shape) == 1 and (path := source.path_of(name.rpartition(".")[0]))
        }
        dtypes = {path: plan.copied[name].dtype for path, name in vectors.items()}
        job = self.job(plan, source)
        with naming(str(plan.source.checkpoint.folder)):
            operations = operations_by_path(plan, source)
            self.checks = fit_blocks(job, operations, dtypes if self.smooth else None, text)
        blocks = fitted_blocks(self.store, list(job.model.blocks) if is_kept(self.checks) else [])
        as_stored = partial(_as_stored, source.layers, vectors)
        return (each for prefix, fitted in blocks for each in as_stored(prefix, fitted))

    def _settings(self, plan: ConversionPlan, read: list[torch.Tensor]) -> dict[str, object]:
        return self.settings | {
            "the version": __version__,
            "the source": plan.source.fingerprint(),
            "the layers' schemes": _digest([(name, plan.operation(name)) for name in plan.rounded]),
            "the text": _digest([ids.tolist() for ids in read]),
            "--calibration-tokens": self.tokens,
            "--seed": self.seed,
            "--smooth": self.smooth,
        }


def operations_by_path(plan: ConversionPlan, source: LazySource) -> dict[str, Operation]:
    """For the layers that are to be fitted."""
    names = {path: each.name for path, each in source.layers.items() if each.name in plan.rounded}
    if not (names and source.model.blocks):
        raise MXFP4Error(f"the model in its config has none of its layers in blocks; {REMEDY}")
    return {path: plan.operation(name) for path, name in names.items()}


def _as_stored(
    layers: Mapping[str, Placed[FloatLayer]],
    vectors: Mapping[str, str],
    prefix: str,
    fitted: FittedBlock,
) -> Iterator[Calibrated]:
    """Transformers may have cut or merged the checkpoint's layers."""
    by_sources: dict[tuple[str, ...], list[tuple[Placed[FloatLayer], Fit]]] = defaultdict(list)
    for name, fit in fitted.fits.items():
        by_sources[layers[f"{prefix}.{name}"].rows.sources].append(
            (layers[f"{prefix}.{name}"], fit)
        )
    for pairs in by_sources.values():
        placed, fits = zip(*pairs, strict=True)
        heights = {part.name: part.shape[0] for part in placed[0].parts}
        if sum(layer.shape[0] for layer in placed) != sum(heights.values()):
            continue  # the text reached only a part of it
        rows = [layer.rows for layer in placed]
        packed, scales, errors = (
            scatter(rows, heights, torch.cat(t)) for t in zip(*fits, strict=True)
        )
        for name in packed:
            error, size = errors[name].sum(0)
            relative = (error / size).clamp(min=0).sqrt().nan_to_num(0.0)
            yield CalibratedLayer(name, packed[name], scales[name], float(relative))
    for name, values in fitted.parameters.items():
        yield Rescaled(vectors[f"{prefix}.{name}"], values)
    for key, values in fitted.factors.items():
        yield SmoothingFactors(f"{prefix}.{key}", values)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
