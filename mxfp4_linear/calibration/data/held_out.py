"""What `eval` has a model generate: text to measure on, which is kept, and answers to show."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from mxfp4_linear import __version__
from mxfp4_linear.calibration.blocks import explaining
from mxfp4_linear.calibration.data.generation import StageProgress, generate_text
from mxfp4_linear.calibration.data.records import Chat
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.checkpoints.files.tensor_files import FileVersion
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.kernels.runtime.cache import cache_directory

_SEED = "held out"  # no integer, so that it is never the text that calibration generated
_ANSWER_TOKENS = 32

logger = logging.getLogger(__name__)


def held_out_text(
    source: Source, model: Any, encoder: Encoder, tokens: int, context: int, progress: StageProgress
) -> list[torch.Tensor]:
    """A later run reads the same text, for as long as the source's files are the same."""
    files = source.files | set(
        map(FileVersion.of, filter(os.path.isfile, source.checkpoint.side_files()))
    )
    key = __version__, tokens, context, sorted((str(f.path.resolve()), f.stamp) for f in files)
    path = cache_directory() / "text" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):  # there is none yet, or a kill cut it short
        sequences = [torch.tensor([ids]) for ids in json.loads(path.read_bytes())]
        logger.info(f"Text: what the source generated before, from {path}")
        return sequences
    sequences = generate_text(encoder, tokens, _SEED, progress, model, context)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps([ids[0].tolist() for ids in sequences]))
    except OSError as error:
        logger.info(f"The text cannot be kept for another run: {path}: {error.strerror}")
    return sequences


def answers_to(questions: Sequence[str], model: Any, encoder: Encoder) -> dict[str, str]:
    """Greedily. A model without a tokenizer gives none."""
    answers = {}
    for question in questions if questions and encoder.tokenizer is not None else ():
        tokenizer: Any = encoder.tokenizer
        if tokenizer.chat_template:
            chat = Chat([{"role": "user", "content": question}])
            prompt = encoder.encode(encoder.render(chat, add_generation_prompt=True))
        else:
            prompt = encoder.opening + encoder.encode(f"Question: {question}\nAnswer:")
        if (room := encoder.within_reach(len(prompt) + _ANSWER_TOKENS) - len(prompt)) > 0:
            ids = torch.tensor([prompt], device=model.device)
            with explaining("the model cannot answer, so pass --answers 0"):
                reply = model.generate(
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, do_sample=False
                )
            answers[question] = tokenizer.decode(reply[0, len(prompt) :], skip_special_tokens=True)
    return answers
