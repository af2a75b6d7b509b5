"""The text that calibration uses: how much, from where, and what of it is held back."""

import random
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mxfp4_linear.calibration.data.corpus import Corpus
from mxfp4_linear.calibration.data.general_text import GENERAL_TEXT
from mxfp4_linear.calibration.data.generation import cut_in, generate_text, hard_wrapped
from mxfp4_linear.calibration.data.tokens import token_sequences
from mxfp4_linear.calibration.job import StageProgress
from mxfp4_linear.calibration.objective import Objective
from mxfp4_linear.calibration.ranks import Ranks
from mxfp4_linear.errors import MXFP4Error

_MIN_TOKENS = 256
_TOKENS_PER_CHANNEL = 16  # by default, for each input of the widest layer
_DEFAULT_TOKEN_RANGE = (16_384, 262_144)
_FEWEST_GENERATED = 12_288
_HELD_BACK_SHARE, _HELD_BACK_RANGE = 16, (64, 4096)
_SHORTEST_SEQUENCE = 4
_GENERAL_TOKENS, _GENERAL_LENGTH, _FEWEST_DISTINCT = 512, 256, 20


class CalibrationText(NamedTuple):
    """As `[1, length]` sequences."""

    fitted: list[torch.Tensor]
    checked: dict[str, list[torch.Tensor]]  # by what they are


@dataclass(frozen=True)
class Sampling:
    objective: Objective
    corpus: Corpus | None  # or else the model generates the text
    widest: int
    has_experts: bool
    asked: int | None
    seed: int

    @property
    def tokens(self) -> int:
        """That are fitted, if there are enough. Those held back come on top."""
        if self.asked is not None and (not isinstance(self.asked, int) or self.asked < _MIN_TOKENS):
            raise MXFP4Error(f"calibration needs at least {_MIN_TOKENS} tokens, not {self.asked!r}")
        fewest, most = _DEFAULT_TOKEN_RANGE
        usual = min(max(_TOKENS_PER_CHANNEL * self.widest, fewest), most)
        if self.corpus is None:  # that costs more than reading, and an expert sees only some of it
            usual = max(usual // 2, fewest) if self.has_experts else usual // 4
            usual = max(usual, _FEWEST_GENERATED)
        return self.asked or usual

    @property
    def all_tokens(self) -> int:
        return self.tokens + _held_back(self.tokens)

    def generate(
        self, progress: StageProgress, model: Any, ranks: Ranks, rows: int
    ) -> list[torch.Tensor]:
        encoder = self.objective.encoder
        return generate_text(encoder, self.all_tokens, self.seed, progress, model, ranks, rows)

    def varied(self, generated: list[torch.Tensor]) -> list[torch.Tensor]:
        encoder = self.objective.encoder
        return cut_in(hard_wrapped(generated, encoder), encoder)

    def read(self) -> list[torch.Tensor]:
        assert self.corpus is not None
        length = 2048 if self.tokens >= 65_536 and self.objective.is_causal else 512
        encoder = self.objective.encoder
        sequences = token_sequences(self.corpus, encoder, self.all_tokens, length, self.seed)
        if (count := _count(sequences)) < _MIN_TOKENS:
            raise MXFP4Error(
                f"{self.corpus}: too little text: {count} tokens, where calibration needs at least "
                f"{_MIN_TOKENS} and does best with {max(self.tokens, _DEFAULT_TOKEN_RANGE[0]):,}"
            )
        phrases = torch.cat(sequences, dim=1)[0].unfold(0, 4, 1).unique(dim=0)
        if len(phrases) < self.widest:
            warnings.warn(
                f"{self.corpus}: {count:,} tokens, in {len(phrases):,} distinct contexts, leave "
                f"the Hessian of a layer with {self.widest:,} inputs singular; it is damped, which "
                "draws the result towards round-to-nearest, so more varied text would do better",
                stacklevel=2,
            )
        return sequences

    def divided(self, sequences: list[torch.Tensor]) -> CalibrationText:
        """Hold back the end. Poor text would pass a check on itself, so other text is added."""
        fitted = list(sequences)
        held: list[torch.Tensor] = []
        wanted = _held_back(min(self.tokens, _count(sequences)))
        while (lacking := wanted - _count(held)) >= _SHORTEST_SEQUENCE:
            last = fitted.pop()
            if last.numel() - lacking >= _SHORTEST_SEQUENCE:  # both parts get its opening token
                fitted.append(last[:, :-lacking])
                last = torch.cat((last[:, :1], last[:, -lacking:]), dim=1)
            held.append(last)
        checked = {"held back": held} | (self._general() if self.corpus else {})
        return CalibrationText(fitted, checked)

    def _general(self) -> dict[str, list[torch.Tensor]]:
        encoder, ids, opening, name = self.objective.encoder, [], [], "of general text"
        with suppress(MXFP4Error):  # there is no tokenizer
            ids, opening = encoder.encode(GENERAL_TEXT), encoder.opening
        if len(set(ids)) < _FEWEST_DISTINCT:  # or it is not one for language
            vocabulary, name = range(encoder.config.vocab_size), "drawn at random"
            ids = random.Random(0).choices(vocabulary, k=_GENERAL_TOKENS)
        step = encoder.within_reach(_GENERAL_LENGTH) - len(opening)
        pieces = torch.tensor(ids[: 2 * _GENERAL_TOKENS]).split(step)
        return {name: [torch.tensor([opening + p.tolist()]) for p in pieces if len(p) > 1]}


def _held_back(tokens: int) -> int:
    return min(max(tokens // _HELD_BACK_SHARE, _HELD_BACK_RANGE[0]), _HELD_BACK_RANGE[1])


def _count(sequences: list[torch.Tensor]) -> int:
    return sum(ids.numel() for ids in sequences)
