"""How a model is run on text, and what it then predicts: causal, masked, paired, or neither."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mxfp4_linear.calibration.blocks import explaining
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.errors import MXFP4Error

_MASK_EVERY = 7  # about BERT's share
_ROWS_AT_ONCE = 64  # each is as wide as the vocabulary


class Prediction(NamedTuple):
    values: torch.Tensor  # `[sequences, predictions, width]`
    are_logits: bool  # or else hidden states
    targets: torch.Tensor | None = None  # `[sequences, predictions]`: the text's own tokens

    def checked(self) -> "Prediction":
        """A logit may be minus infinity."""
        if not self.values.detach().amax(-1).isfinite().all():
            raise MXFP4Error("the model gave NaN or Inf; run `mxfp4-linear inspect` on it")
        return self

    @torch.no_grad()
    def drawn_gradient(self, seed: int, device: torch.device) -> torch.Tensor:
        """A random gradient whose covariance is the curvature of `losses`, made on `device`.

        That of a token drawn from the prediction would do, but is mostly tiny and now and then
        huge. Here every token has a part, with a random sign. `seed` is for the first sequence.
        """
        found, (_, count, width) = torch.empty_like(self.values), self.values.shape
        for number, pair in enumerate(zip(self.values, found, strict=True), start=seed):
            generator, shape = (
                torch.Generator().manual_seed(number),
                (min(count, _ROWS_AT_ONCE), width),
            )
            signs = (
                torch.randint(2, shape, generator=generator, dtype=torch.int8).to(device) * 2 - 1
            )
            for values, into in zip(*(t.split(_ROWS_AT_ONCE) for t in pair), strict=True):
                values = values.to(device).float()
                signs = signs.roll(int(torch.randint(signs.numel(), (), generator=generator)))
                if self.are_logits:
                    chances = values.softmax(-1)
                    parts = chances.sqrt().mul_(signs[: len(values)])
                    into.copy_(parts.addcmul_(chances, parts.sum(-1, keepdim=True), value=-1))
                else:
                    into.copy_(signs[: len(values)] * 2**0.5 / _lengths(values))
        return found

    def losses(self, exact: "Prediction") -> torch.Tensor:
        """For each prediction: the KL from `exact`, or a hidden state's relative squared error."""
        parts = []
        for ours, theirs in zip(self.pieces(), exact.pieces(), strict=True):
            if self.are_logits:
                ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
                chances = theirs.exp()
                parts.append(torch.where(chances == 0, 0, chances * (theirs - ours)).sum(-1))
            else:
                parts.append(((ours - theirs) / _lengths(theirs)).square().sum(-1))
        return torch.cat(parts).double().cpu()

    def surprisals(self) -> torch.Tensor:
        """Of the targets, in nats."""
        assert self.targets is not None
        targets = (each for row in self.targets for each in row.split(_ROWS_AT_ONCE))
        parts = (
            -rows.log_softmax(-1).gather(1, tokens[:, None])
            for rows, tokens in zip(self.pieces(), targets, strict=True)
        )
        return torch.cat(list(parts)).flatten().double().cpu()

    def pieces(self) -> Iterator[torch.Tensor]:
        """The rows in float32, a few at a time."""
        return (rows.float() for each in self.values for rows in each.split(_ROWS_AT_ONCE))


class Objective:
    """Calling it runs a model of this class on `[sequences, length]` tokens."""

    def __init__(self, model_class: Any, encoder: Encoder, skips_classifier: bool = False) -> None:
        """A classifier says little for each sequence. Its hidden states can be taken instead."""
        self.name, self.encoder = model_class.__name__, encoder
        self._arguments = inspect.signature(model_class.forward).parameters
        self._generates = hasattr(model_class, "generate")
        self._has_decoder = encoder.is_encoder_decoder and "decoder_input_ids" in self._arguments
        self._is_masked = self.name.endswith("ForMaskedLM")
        self._skips_head = skips_classifier and not (self._generates or self._is_masked)
        self.is_causal = self._generates and not self._has_decoder
        reads_text = self.is_causal or getattr(model_class, "main_input_name", "") == "input_ids"
        if not reads_text:
            raise MXFP4Error(f"{self.name} is not a model of Transformers that reads text")
        tokenizer = None if self.is_causal else encoder.tokenizer
        self._closing = [] if tokenizer is None else encoder.closing
        self._mask = getattr(tokenizer, "mask_token_id", None) if self._is_masked else None

    def require_causal(self, option: str) -> None:
        if not self.is_causal:
            raise MXFP4Error(
                f"{self.name} is not a causal language model, so it cannot write its own text; "
                f"give some with {option}"
            )

    def positions(self, length: int) -> int:
        """An encoder-decoder reads the first half of a sequence, and predicts the second."""
        return length // 2 if self._has_decoder and self._generates else length

    def __call__(self, model: Any, ids: torch.Tensor) -> Prediction:
        ids, length = ids.to(model.device), self.positions(ids.shape[1])
        given, targets = ids[:, :length].clone(), ids[:, -length:]
        masked = slice(1, max(length - 1, 2), _MASK_EVERY)
        if self._closing and length > 2:
            given[:, -1] = self._closing[0]
        if self._mask is not None:
            given[:, masked] = self._mask
        inputs: dict[str, Any] = {"input_ids": given}
        if self._has_decoder:
            start = torch.full_like(ids[:, :1], self.encoder.decoder_start)
            inputs["decoder_input_ids"] = torch.cat((start, targets[:, :-1]), dim=1)
        if self._generates or "use_cache" in self._arguments:
            inputs["use_cache"] = False
        with explaining(f"the model cannot run on {ids.shape[1]} tokens"):
            values, are_logits = self._read(
                (model.base_model if self._skips_head else model)(**inputs)
            )
        if self.is_causal:
            return Prediction(values[:, -length:-1], True, targets[:, 1:])
        if self._mask is not None:
            return Prediction(values[:, masked], True, targets[:, masked])
        return Prediction(values, are_logits, targets if self._generates else None)

    def _read(self, output: Any) -> tuple[torch.Tensor, bool]:
        named = output if isinstance(output, dict) else {"": output[0]}
        name = next((n for n in named if n.endswith("logits") and "router" not in n), None)
        values = named[name or next(iter(named))]
        values = values[:, None] if values.ndim == 2 else values.flatten(1, -2)
        if name and values.shape[-1] == 1:  # one score, as a reranker gives, is a log-odds
            values = torch.cat((torch.zeros_like(values), values), dim=-1)
        return values, bool(name) or self._generates


def _lengths(states: torch.Tensor) -> torch.Tensor:
    return states.norm(dim=-1, keepdim=True).clamp(min=torch.finfo().tiny)
