"""Text that a model writes itself, which calibrates it as well as a data set does."""

import itertools
import random
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from mxfp4_linear.calibration.blocks import explaining
from mxfp4_linear.calibration.data.records import Chat
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.errors import MXFP4Error

StageProgress = Callable[[int, int, str], None]  # done, total, and what is being done

_ROWS_AT_ONCE = 64
_SHORTEST_SEQUENCE, _LONGEST_SEQUENCE = 256, 1024
_CHAT_EVERY = 3  # the other sequences are documents, with no template
_LINE_WIDTHS = (60, 80)
_INDENTS = (0, 0, 2, 3, 4)

# fmt: off
_TOPICS = (
    "a forgotten war", "the ocean floor", "buying a house", "a family quarrel", "prime numbers",
    "an election", "baking bread", "the immune system", "a football match", "copyright law",
    "a long journey", "inflation", "free will", "computer networks", "a famous painter",
    "climate and farming", "learning a language", "black holes", "an old friendship", "databases",
    "a religious festival", "jazz", "a failed company", "chemical reactions", "raising children",
    "a murder trial", "medieval towns", "probability", "a new telephone", "birds in winter",
    "operating systems",
)
_REQUESTS = (
    "Explain {} in depth.", "Write a short story about {}.", "Write a news report on {}.",
    "Write a Python program that has to do with {}.", "Argue for an unusual view of {}.",
    "Pose a maths problem about {}, and solve it step by step.",
    "Answer in a language other than English: what do you know about {}?",
)
_OPENINGS = (
    "The history of {}", "Chapter 3\n\nShe had not thought about {} since", "Notes on {}\n\n",
    "Abstract\n\nWe study {}", "I have been reading about {}, and", "LONDON - A report on {}",
    "It is often said of {} that", '"Tell me about {}," he said.', "This manual describes {}.",
    "Few people who write about {}", '"""Tools for {}."""\n\nimport',
    "4.2. Rules for {}\n\nIn this section, the term", "# A guide to {}\n\n**Note:**",
)
# fmt: on


def no_progress(done: int, total: int, stage: str) -> None:
    """The `StageProgress` that shows nothing."""


def generate_text(
    encoder: Encoder,
    tokens: int,
    seed: int | str,
    progress: StageProgress,
    model: Any,
    longest: int = _LONGEST_SEQUENCE,
) -> list[torch.Tensor]:
    """Sample `tokens` tokens from the model's own distribution, as `[1, length]` sequences."""
    length = encoder.within_reach(
        min(max(tokens // _ROWS_AT_ONCE, _SHORTEST_SEQUENCE), longest, tokens)
    )
    chance = random.Random(seed)
    prompts = _prompts(encoder, chance)
    generator = torch.Generator().manual_seed(chance.getrandbits(63))
    count = -(-tokens // length)
    sequences: list[torch.Tensor] = []
    for start in range(0, count, _ROWS_AT_ONCE):
        width = min(count - start, _ROWS_AT_ONCE)
        rows = [next(prompts)[: max(length // 2, 1)] for _ in range(width)]

        def report(position: int, done: int = start * length, width: int = width) -> None:
            progress(done + width * position, count * length, "Generating text")

        sequences += _sample(model, _Sampler(rows, generator, report), length).split(1)
    sequences[-1] = sequences[-1][:, : tokens - (count - 1) * length]
    return [ids for ids in sequences if ids.numel() > 1]


def hard_wrapped(sequences: list[torch.Tensor], encoder: Encoder) -> list[torch.Tensor]:
    """Break some documents into short, indented lines.

    Models seldom write so, but much of what they read is, and such lines excite channels of their
    own. Each sequence keeps its length.
    """
    if encoder.tokenizer is None:
        return sequences
    chance, opening, result = random.Random(0), encoder.opening, list(sequences)
    for index in range(0, len(sequences), _CHAT_EVERY):
        ids, indent = sequences[index][0].tolist(), " " * chance.choice(_INDENTS)
        wrapper = textwrap.TextWrapper(chance.randint(*_LINE_WIDTHS), indent, indent)
        lines = encoder.tokenizer.decode(ids[len(opening) :]).split("\n")
        wrapped = opening + encoder.encode("\n".join(map(wrapper.fill, lines)))
        result[index] = torch.tensor([wrapped[: len(ids)] + ids[len(wrapped) :]])
    return result


def draw(scores: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Sample `[T, 1]` tokens. Unlike `multinomial`, this takes one random number for each."""
    sums = scores.softmax(-1).cumsum(-1)
    if not sums[:, -1].isfinite().all():
        raise MXFP4Error("the model gave NaN or Inf; run `mxfp4-linear inspect` on it")
    draws = torch.rand(len(sums), 1, generator=generator).to(sums.device) * sums[:, -1:]
    return torch.searchsorted(sums, draws).clamp_(max=sums.shape[1] - 1)


def _prompts(encoder: Encoder, chance: random.Random) -> Iterator[list[int]]:
    """Documents and chats in turn. Without a tokenizer, a random token has to do."""
    if encoder.tokenizer is None:
        warnings.warn(
            "the model has no tokenizer, so its text starts from random tokens", stacklevel=2
        )
    while encoder.tokenizer is None:
        yield [chance.randrange(encoder.config.vocab_size)]
    topics = itertools.cycle(chance.sample(_TOPICS, len(_TOPICS)))
    for number, topic in enumerate(topics, start=1):
        if encoder.tokenizer.chat_template and number % _CHAT_EVERY == 0:
            chat = Chat([{"role": "user", "content": chance.choice(_REQUESTS).format(topic)}])
            yield encoder.encode(encoder.render(chat, add_generation_prompt=True))
        else:
            yield encoder.opening + encoder.encode(chance.choice(_OPENINGS).format(topic))


class _Sampler(transformers.LogitsProcessor):
    """Picks each next token: a row's prompt while it lasts, so that no row needs padding."""

    def __init__(
        self, prompts: list[list[int]], generator: torch.Generator, report: Callable[[int], None]
    ) -> None:
        self.prompts, self.generator, self.report = prompts, generator, report

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        position = input_ids.shape[1]
        chosen = draw(scores, self.generator)
        for row, prompt in enumerate(self.prompts):
            if position < len(prompt):
                chosen[row] = prompt[position]
        self.report(position + 1)
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)


def _sample(model: Any, sampler: _Sampler, length: int) -> torch.Tensor:
    first = torch.tensor([prompt[:1] for prompt in sampler.prompts], device=model.device)
    # The model's own settings would narrow the text, and end it early.
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        with explaining("the model cannot write text"):
            return model.generate(
                input_ids=first,
                attention_mask=torch.ones_like(first),
                max_new_tokens=length - 1,
                logits_processor=[sampler],
                use_cache=True,
            ).cpu()
    finally:
        model.generation_config = settings
