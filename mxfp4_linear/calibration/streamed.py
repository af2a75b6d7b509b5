"""Calibration while converting: the source's weights are read a block at a time."""

import copy
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn

from mxfp4_linear.calibration.blocks import main_stack
from mxfp4_linear.calibration.data.corpus import Corpus, Text
from mxfp4_linear.calibration.data.generation import StageProgress, no_progress
from mxfp4_linear.calibration.data.sampling import calibration_sequences
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.fitting import FittedLayers, fit_blocks
from mxfp4_linear.calibration.whole_models import with_best_model, working_dtype
from mxfp4_linear.checkpoints.calibrated import Calibrated, CalibratedLayer, Rescaled
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.checkpoints.float_layer import FloatLayer
from mxfp4_linear.checkpoints.smoothing_record import is_smoothed
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.model.loader.loading import build_model, check_causal
from mxfp4_linear.model.loader.rearranging import Placed, RearrangedError, scatter
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME, fused_name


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
    ) -> None:
        self.smooth = smooth
        self.corpus = None if text is None else Corpus(text, column)
        self.tokens, self.seed, self.progress = tokens, seed, progress
        self._sequences: list[torch.Tensor] = []

    def check(self, plan: ConversionPlan) -> None:
        checkpoint = plan.source.checkpoint
        check_causal(checkpoint)
        if self.smooth and is_smoothed(checkpoint.config):
            raise MXFP4Error(f"{checkpoint.folder} is smoothed; leave out --smooth")
        if not plan.quantized:
            plan.refuse_as_idle()

    def sequences(self, plan: ConversionPlan, device: torch.device) -> list[torch.Tensor]:
        if not self._sequences:
            self.check(plan)
            self._sequences = calibration_sequences(
                self.corpus,
                Encoder.of(plan.source.checkpoint),
                lambda generate: with_best_model(plan, device, generate),
                widest=max(layer.shape[1] for layer in plan.quantized.values()),
                has_experts=any(map(EXPERT_NAME.fullmatch, plan.quantized)),
                tokens=self.tokens,
                seed=self.seed,
                progress=self.progress,
            )
        return self._sequences

    def __call__(self, plan: ConversionPlan, device: torch.device) -> Iterator[Calibrated]:
        sequences, weights = self.sequences(plan, device), LazyWeights(plan, device)
        dtype = working_dtype(plan.source, "cpu")
        model = build_model(plan.source.checkpoint, "cpu", dtype, weights.defer)
        vectors = {path: plan.copied[name].dtype for path, name in weights.vectors.items()}
        with naming(str(plan.source.checkpoint.folder)):
            operations = weights.operations()
            weights.fill_outside(main_stack(operations))
            for fitted in fit_blocks(
                model,
                operations,
                vectors if self.smooth else None,
                sequences,
                weights.take_block,
                self.progress,
            ):
                if isinstance(fitted, FittedLayers):
                    yield from weights.as_stored(fitted)
                elif isinstance(fitted, Rescaled):
                    yield fitted._replace(name=weights.vectors[fitted.name])
                else:
                    yield fitted


class LazyWeights:
    """Keeps the large weights out of the model until their block's turn."""

    def __init__(self, plan: ConversionPlan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.layers: dict[str, Placed[FloatLayer]] = {}
        self.vectors: dict[str, str] = {}  # the checkpoint's name of each norm weight and bias

    def defer(self, skeleton: Skeleton) -> None:
        self.skeleton, self.layers = skeleton, skeleton.place(self.plan.rewritten)
        for path, layer in self.layers.items():
            with naming(layer.name):
                skeleton.defer(path, layer, read=None, bits=0)
        for name, tensor in self.plan.copied.items():
            owner, _, member = name.rpartition(".")
            with suppress(RearrangedError):
                if len(tensor.shape) == 1 and (owner_path := skeleton.path_of(owner)):
                    self.vectors[f"{owner_path}.{member}"] = name

    def operations(self) -> dict[str, Operation]:
        """By path, for the layers that are to be fitted."""
        names = {
            p: each.name for p, each in self.layers.items() if each.name in self.plan.quantized
        }
        if not names:
            raise MXFP4Error("the model in its config has none of its layers")
        return {path: self.plan.operation(name) for path, name in names.items()}

    def fill_outside(self, stack: str) -> None:
        for path, layer in self.layers.items():
            if not path.startswith(f"{stack}."):
                self.skeleton.fill_float(path, layer.read())

    def take_block(self, prefix: str) -> nn.Module:
        """Return a copy that has the weights. The model's own block is left without them."""
        layers = {p: layer for p, layer in self.layers.items() if p.startswith(f"{prefix}.")}
        for path, layer in layers.items():
            self.skeleton.fill_float(path, layer.read(self.device), torch.float32)
        weights = (self.skeleton.deferred[path].weight for path in layers)
        original: nn.Module = self.skeleton.model.get_submodule(prefix)
        block = copy.deepcopy(original, {id(weight): weight for weight in weights})
        for path, layer in layers.items():
            self.skeleton.fill_float(path, torch.empty(layer.shape, device="meta"))
        return block.to(self.device, torch.float32)

    def as_stored(self, fitted: FittedLayers) -> Iterator[CalibratedLayer]:
        """Transformers may have cut or merged the checkpoint's layers."""
        layers = [self.layers[path] for path in fitted.paths]
        rows = [layer.rows for layer in layers]
        heights = {part.name: part.shape[0] for layer in layers for part in layer.parts}
        with naming(fused_name(layers[0].name)):
            packed, scales, errors = (scatter(rows, heights, tensor) for tensor in fitted.fit)
        for name in packed:
            error, size = errors[name].sum(0)
            relative = (error / size).clamp(min=0).sqrt().nan_to_num(0.0)
            yield CalibratedLayer(name, packed[name], scales[name], float(relative))
