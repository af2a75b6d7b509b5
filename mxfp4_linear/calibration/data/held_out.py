"""What `eval` has a model generate: text to measure on, which is kept, and answers to show."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from mxfp4_linear import __version__
from mxfp4_linear.calibration.blocks import Blockwise, advising, explaining, is_mostly_free
from mxfp4_linear.calibration.data.generation import generate_text
from mxfp4_linear.calibration.data.records import Chat
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.job import StageProgress
from mxfp4_linear.calibration.ranks import ALONE
from mxfp4_linear.calibration.stream import UnevenStream
from mxfp4_linear.calibration.whole_models import generated_by_best_model
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.kernels.runtime.cache import cache_directory

_SEED = "held out"  # no integer, so that it is never the text that calibration generated
_ANSWER_TOKENS = 32

logger = logging.getLogger(__name__)


def held_out_text(
    source: Source,
    device: torch.device,
    encoder: Encoder,
    tokens: int,
    context: int,
    progress: StageProgress,
) -> list[torch.Tensor]:
    """A later run reads the same text, for as long as the source's files are the same."""
    key = __version__, tokens, context, source.fingerprint()
    path = cache_directory() / "text" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):  # there is none yet, or a kill cut it short
        sequences = [torch.tensor([ids]) for ids in json.loads(path.read_bytes())]
        logger.info(f"Text: what the source generated before, from {path}")
        return sequences
    generate = partial(generate_text, encoder, tokens, _SEED, progress, longest=context)
    with advising("give text with --text"):
        sequences = generated_by_best_model(source, device, ALONE, generate, "--text")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps([ids[0].tolist() for ids in sequences]))
    except OSError as error:
        logger.info(f"The text cannot be kept for another run: {path}: {error.strerror}")
    return sequences


def answers_to(questions: Sequence[str], model: Blockwise, encoder: Encoder) -> dict[str, str]:
    """Greedily. Blocks are read again for each token, but for those that a GPU has room to keep."""
    if not questions or encoder.tokenizer is None:
        return {}
    prompts = {question: _prompt(question, encoder) for question in questions}
    prompts = {question: ids for question, ids in prompts.items() if _room(ids, encoder) > 0}
    kept: dict[str, torch.nn.Module] = {}
    with (
        advising("pass --answers 0"),
        UnevenStream(model, partial(_answer, encoder), list(prompts.values())) as stream,
    ):
        for prefix in stream:
            block = kept[prefix] if prefix in kept else model.take(prefix)
            stream.advance(block)
            if is_mostly_free(model.device, 0.25):
                kept[prefix] = block
        return {question: stream.result(index) for index, question in enumerate(prompts)}


def _prompt(question: str, encoder: Encoder) -> torch.Tensor:
    if getattr(encoder.tokenizer, "chat_template", None):
        chat = Chat([{"role": "user", "content": question}])
        return torch.tensor([encoder.encode(encoder.render(chat, add_generation_prompt=True))])
    return torch.tensor([encoder.opening + encoder.encode(f"Question: {question}\nAnswer:")])


def _room(prompt: torch.Tensor, encoder: Encoder) -> int:
    return encoder.within_reach(prompt.numel() + _ANSWER_TOKENS) - prompt.numel()


def _answer(encoder: Encoder, model: Any, prompt: torch.Tensor) -> str:
    tokenizer: Any = encoder.tokenizer
    ids = prompt.to(model.device)
    with explaining("the model cannot answer"):
        reply = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=_room(ids, encoder),
            do_sample=False,
            disable_compile=True,
        )
    return tokenizer.decode(reply[0, ids.numel() :], skip_special_tokens=True)
