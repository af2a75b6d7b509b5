"""Text that a model writes itself, which calibrates it as well as a data set does."""

import itertools
import random
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from mxfp4_linear.calibration.blocks import explaining, without_cudnn_attention
from mxfp4_linear.calibration.data.records import Chat
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.job import StageProgress
from mxfp4_linear.calibration.methods.products import cpu_has_bfloat16
from mxfp4_linear.calibration.ranks import ALONE, Ranks
from mxfp4_linear.calibration.stream import map_leaves
from mxfp4_linear.errors import MXFP4Error

_USUAL_ROWS = 64
_SHORTEST_SEQUENCE, _LONGEST_SEQUENCE = 192, 1024
_CHAT_EVERY = 3  # the other sequences are documents, with no template
_LINE_WIDTHS = (60, 80)
_INDENTS = (0, 0, 2, 3, 4)
_MOST_MOVED = 32

# fmt: off
_TOPICS = (
    "a forgotten war", "the ocean floor", "buying a house", "a family quarrel", "prime numbers",
    "an election", "baking bread", "the immune system", "a football match", "copyright law",
    "a long journey", "inflation", "free will", "computer networks", "a famous painter",
    "climate and farming", "learning a language", "black holes", "an old friendship", "databases",
    "a religious festival", "jazz", "a failed company", "chemical reactions", "raising children",
    "a murder trial", "medieval towns", "probability", "a new telephone", "birds in winter",
    "operating systems", "the Ottoman Empire", "a flood in Bangladesh", "Kant's ethics",
    "mountaineering in Peru", "a dockers' strike", "antibiotics", "Japanese gardens", "a shipwreck",
    "the Supreme Court", "volcanoes", "an opera singer", "interest rates", "Greek myths",
    "a border dispute", "repairing an engine", "Victorian novels", "insects", "a school teacher",
    "the Nile", "quantum mechanics", "a haunted inn", "taxes", "chess", "the Russian Revolution",
    "a hospital ward", "grammar", "Indian cooking", "a bank robbery", "genetics", "cathedrals",
    "a film director", "the Arctic", "poetry", "compilers", "sorting algorithms", "web servers",
    "a programming language", "debugging", "file formats", "software licences", "linear algebra",
    "encryption", "type systems", "shell scripts", "translation",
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
    "Subject: Re: {}\n\nWell, I don't think", "Reference: {}\n\nThe function `",
    "So you want to know about {}? Suppose that", "Questions and answers on {}\n\n1.",
)
# fmt: on


def generate_text(
    encoder: Encoder,
    tokens: int,
    seed: int | str,
    progress: StageProgress,
    model: Any,
    ranks: Ranks = ALONE,
    rows_at_once: int = 2 * _USUAL_ROWS,
    longest: int = _LONGEST_SEQUENCE,
) -> list[torch.Tensor]:
    """Sample `tokens` tokens from the model, and return this rank's `[1, length]` sequences.

    Each has its own random numbers, so the text does not depend on who generates it.
    """
    length = encoder.within_reach(
        min(max(-(-tokens // _USUAL_ROWS), _SHORTEST_SEQUENCE), longest, tokens)
    )
    chance, count = random.Random(seed), -(-tokens // length)
    generator = torch.Generator().manual_seed(chance.getrandbits(63))
    prompts = [p[: max(length // 2, 1)] for p in itertools.islice(_prompts(encoder, chance), count)]
    chances, own = torch.rand(count, length, generator=generator), ranks.dealt(range(count))
    sequences: list[torch.Tensor] = []

    def report(rows: int, position: int) -> None:
        progress(len(sequences) * length + rows * position, len(own) * length, "Generating text")

    chances = chances.to(model.device)
    for batch in torch.tensor(own).chunk(-(-len(own) // rows_at_once)) if own else ():
        sampler = _Sampler([prompts[n] for n in batch], chances[batch], partial(report, len(batch)))
        sequences += _sample(model, sampler, length).split(1)
    kept = (ids[:, : tokens - n * length].clone() for n, ids in zip(own, sequences, strict=True))
    return [ids for ids in kept if ids.numel() > 1]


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
        text = encoder.tokenizer.decode(ids[len(opening) :], clean_up_tokenization_spaces=False)
        lines = text.split("\n")
        wrapped = opening + encoder.encode("\n".join(map(wrapper.fill, lines)))
        result[index] = torch.tensor([wrapped[: len(ids)] + ids[len(wrapped) :]])
    return result


def cut_in(sequences: list[torch.Tensor], encoder: Encoder) -> list[torch.Tensor]:
    """Move the first few tokens of each document to its end.

    Attention rests on a sequence's first token. In other text that can be any token, while the
    openings here have only a few.
    """
    if encoder.tokenizer is None:
        return sequences
    chance, kept, result = random.Random(0), len(encoder.opening), list(sequences)
    for index, ids in enumerate(sequences):
        if (index + 1) % _CHAT_EVERY:
            rest = ids[:, kept:].roll(-chance.randrange(_MOST_MOVED), 1)
            result[index] = torch.cat((ids[:, :kept], rest), dim=1)
    return result


def draw(scores: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """Sample `[T, 1]` tokens, from a number between 0 and 1 for each."""
    sums = scores.softmax(-1).cumsum(-1)
    if not sums[:, -1].isfinite().all():
        raise MXFP4Error("the model gave NaN or Inf; run `mxfp4-linear inspect` on it")
    draws = chances.to(sums.device) * sums[:, -1:]
    return torch.searchsorted(sums, draws).clamp_(max=sums.shape[1] - 1)


def _prompts(encoder: Encoder, chance: random.Random) -> Iterator[list[int]]:
    """Documents and chats in turn. Without a tokenizer, a random token has to do."""
    if encoder.tokenizer is None:
        warnings.warn(
            "the model has no tokenizer, so its text starts from random tokens", stacklevel=2
        )
    while encoder.tokenizer is None:
        yield [chance.randrange(encoder.config.vocab_size)]
    topics, requests, openings = (
        itertools.cycle(chance.sample(each, len(each))) for each in (_TOPICS, _REQUESTS, _OPENINGS)
    )
    for number, topic in enumerate(topics, start=1):
        if encoder.tokenizer.chat_template and number % _CHAT_EVERY == 0:
            chat = Chat([{"role": "user", "content": next(requests).format(topic)}])
            yield encoder.encode(encoder.render(chat, add_generation_prompt=True))
        else:
            yield encoder.opening + encoder.encode(next(openings).format(topic))


class _Sampler(transformers.LogitsProcessor):
    """Picks each next token: a row's prompt while it lasts, so that no row needs padding."""

    def __init__(
        self, prompts: list[list[int]], chances: torch.Tensor, report: Callable[[int], None]
    ) -> None:
        self.prompts, self.chances, self.report = prompts, chances, report

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        position = input_ids.shape[1]
        chosen = draw(scores, self.chances[:, position, None])
        for row, prompt in enumerate(self.prompts):
            if position < len(prompt):
                chosen[row] = prompt[position]
        self.report(position + 1)
        return scores.zero_().scatter_(1, chosen, 1.0)


class _DecodeAttention(TorchFunctionMode):
    """For one token, a CPU's fused attention takes seven times as long in 16 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention or not args:
            return func(*args, **(kwargs or {}))
        query, options = args[0], kwargs or {}
        is_plain = len(args) == 3 and options.get("attn_mask") is None
        is_quick = query.dtype == torch.bfloat16 and cpu_has_bfloat16()
        if is_plain and is_quick and query.shape[2:-1] == (1,) and not options.get("is_causal"):
            scale = options.get("scale") or query.shape[-1] ** -0.5
            return _attended(query, args[1], args[2], scale)
        wide = map_leaves(lambda t: t.float() if t.is_floating_point() else t, (args, options))
        return func(*wide[0], **wide[1]).to(query.dtype)


def _attended(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> torch.Tensor:
    """For one token in each row. The heads that share keys are the rows of one product."""
    scores = query.reshape(*keys.shape[:2], -1, query.shape[-1]) @ keys.mT
    return (scores.mul_(scale).softmax(-1) @ values).view(*query.shape[:-1], -1)


@contextmanager
def _grouped_experts(model: Any) -> Iterator[None]:
    """Transformers 5.17 would decode with a copy of the experts' weights for each row."""
    vars(model)["_optimize_model_for_decode"] = nullcontext
    try:
        yield
    finally:
        del vars(model)["_optimize_model_for_decode"]


def _sample(model: Any, sampler: _Sampler, length: int) -> torch.Tensor:
    first = torch.tensor([prompt[:1] for prompt in sampler.prompts], device=model.device)
    # The model's own settings would narrow the text, and end it early.
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    is_slow = model.device.type == "cpu" and model.dtype != torch.float32
    try:
        with (
            explaining("the model cannot write text"),
            without_cudnn_attention(),
            _grouped_experts(model),
            _DecodeAttention() if is_slow else nullcontext(),
        ):
            return model.generate(
                input_ids=first,
                attention_mask=torch.ones_like(first),
                max_new_tokens=length - 1,
                logits_processor=[sampler],
                use_cache=True,
            ).cpu()
    finally:
        model.generation_config = settings
