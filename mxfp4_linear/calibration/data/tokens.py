"""Text as sequences of a model's tokens."""

import heapq
import itertools
import logging
import random
import tempfile
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from mxfp4_linear.calibration.data.corpus import Corpus
from mxfp4_linear.calibration.data.records import Chat, Document, Ids
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.files.side_files import copy_side_files
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.model.loader.loading import model_config

_MAX_SCANNED, _MAX_DOWNLOADED = 1 << 30, 1 << 27  # characters, from which passages are drawn
_MAX_CHARACTERS_PER_TOKEN = 64  # on average over all the text that is used
_STARTS = ("decoder_start", "bos", "pad")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")

logger = logging.getLogger(__name__)


class Encoder:
    def __init__(self, config: Any, load_tokenizer: Callable[[], Any], no_tokenizer: str) -> None:
        """`load_tokenizer` returns None if there is none, and then text gets `no_tokenizer`."""
        self.config = config.get_text_config()
        self.is_encoder_decoder = bool(getattr(config, "is_encoder_decoder", False))
        starts = (
            getattr(c, f"{name}_token_id", None) for name in _STARTS for c in (config, self.config)
        )
        self.decoder_start = next((token for token in starts if isinstance(token, int)), 0)
        self._load_tokenizer, self._no_tokenizer = load_tokenizer, no_tokenizer
        self.dropped_padding = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Encoder":
        config = model_config(checkpoint)
        return cls(
            config,
            lambda: _stored_tokenizer(checkpoint, config),
            f"{checkpoint.folder} has no tokenizer; add the model's tokenizer files, or give token "
            'ids as JSON Lines of {"input_ids": [...]}',
        )

    @cached_property
    def tokenizer(self) -> Any | None:
        return self._load_tokenizer()

    @property
    def opening(self) -> list[int]:
        return self._special(slice(1), ("bos", "cls"))

    @property
    def closing(self) -> list[int]:
        return self._special(slice(-1, None), ("eos", "sep"))

    def _special(self, place: slice, kinds: tuple[str, ...]) -> list[int]:
        """The token that the tokenizer adds at that end of any text, if it does."""
        tokenizer = self._required_tokenizer()
        ids = [getattr(tokenizer, f"{kind}_token_id", None) for kind in kinds]
        return [token for token in tokenizer("a")["input_ids"][place] if token in ids]

    def within_reach(self, length: int) -> int:
        positions = getattr(self.config, "max_position_embeddings", None) or 0
        return min(length, positions) if positions > 0 else length  # -1 means any number

    def encode(self, passage: Document, tokens: int | None = None) -> list[int]:
        """Encode at least `tokens` of it. A tokenizer takes gigabytes for a very long chat."""
        if isinstance(passage, Ids):
            ids = self._unpadded(passage.values) if passage.may_be_padded else passage.values
        else:
            text = self.render(passage) if isinstance(passage, Chat) else passage
            text = text[: tokens and _MAX_CHARACTERS_PER_TOKEN * tokens]
            ids = self._required_tokenizer()(text, add_special_tokens=False, verbose=False)[
                "input_ids"
            ]
        if strays := [token for token in ids if not 0 <= token < self.config.vocab_size]:
            raise MXFP4Error(
                f"token id {strays[0]} is outside the vocabulary of {self.config.vocab_size}"
            )
        return ids

    def _required_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise MXFP4Error(self._no_tokenizer)
        return self.tokenizer

    def render(self, chat: Chat, **options: bool) -> str:
        tokenizer = self._required_tokenizer()
        if not tokenizer.chat_template:  # a base model reads a chat as it would any text
            return "".join(f"{message.get('content') or ''}\n\n" for message in chat.messages)
        try:
            return tokenizer.apply_chat_template(chat.messages, tokenize=False, **options)
        except Exception as error:  # a template raises what it likes
            cause = str(error).strip().partition("\n")[0]
            raise MXFP4Error(f"the chat template failed ({cause}); give 'text' records") from error

    def _unpadded(self, ids: list[int]) -> list[int]:
        """Drop a run of padding from either end. One such token alone may mark the text's end."""
        for _ in ("start", "end"):
            if len(ids) > 1 and ids[0] == ids[1] and ids[0] in self._padding_ids:
                self.dropped_padding = True
                ids = list(itertools.dropwhile(ids[0].__eq__, ids))
            ids = ids[::-1]
        return ids

    @cached_property
    def _padding_ids(self) -> list[Any]:
        found = [
            getattr(owner, name, None)
            for owner in (self.config, self.tokenizer)
            for name in ("pad_token_id", "eos_token_id")
        ]
        return [token for each in found for token in (each if isinstance(each, list) else [each])]


def _stored_tokenizer(checkpoint: Checkpoint, config: Any) -> Any | None:
    folder, files = checkpoint.folder, checkpoint.side_files()
    if checkpoint.trusts_code:
        files = checkpoint.sort_other_files()[0]
    if not any(path.match(pattern) for path in files for pattern in _TOKENIZER_FILES):
        return None
    with tempfile.TemporaryDirectory() as copy:  # cleaned of byte-order marks
        copy_side_files(files, folder, Path(copy))
        try:
            return transformers.AutoTokenizer.from_pretrained(
                copy, config=config, trust_remote_code=checkpoint.trusts_code
            )
        except Exception as error:  # the tokenizers library raises bare Exceptions
            cause = str(error).strip().partition("\n")[0]
            raise MXFP4Error(f"cannot load the tokenizer of {folder}: {cause}") from error


def token_sequences(
    corpus: Corpus, encoder: Encoder, tokens: int, length: int, seed: int | None = None
) -> list[torch.Tensor]:
    """Return up to `tokens` tokens in `[1, length]` pieces; the last may be shorter.

    With a seed, passages are drawn from all over a file; without, it is read from the top.
    """
    stream: list[int] = []
    opening: list[int] | None = None
    with closing(corpus.documents() if seed is None else _drawn(corpus, seed, tokens)) as passages:
        for passage in passages:
            with naming(str(corpus)):
                stream += encoder.encode(passage, tokens)
            # Some models go badly wrong without their opening token. Ids are taken as they are.
            if opening is None:
                opening = [] if isinstance(passage, Ids) else encoder.opening
            if len(stream) >= tokens:
                corpus.left_out += ["any text after those"] * (seed is None)
                break
    if opening is None:
        raise MXFP4Error(f"{corpus}: too little text: it has none")
    if encoder.dropped_padding:
        warnings.warn(
            f"{corpus}: its token ids have no attention_mask, so runs of the padding token at "
            "their ends were left out",
            stacklevel=2,
        )
    step, stream = encoder.within_reach(length) - len(opening), stream[:tokens]
    logger.info(f"Text: {len(stream):,} tokens from {corpus.account()}")
    pieces = [stream[start : start + step] for start in range(0, len(stream), step)]
    return [torch.tensor([opening + piece]) for piece in pieces if len(opening + piece) > 1]


def _drawn(corpus: Corpus, seed: int, tokens: int) -> Generator[Document, None, None]:
    """Shuffle by random keys, and keep only the passages that can come among the first `tokens`."""
    pool: list[tuple[float, int, int, Document]] = []
    chance, held, seen = random.Random(seed), 0, 0
    limit = _MAX_DOWNLOADED if corpus.hub_name else _MAX_SCANNED
    for passage in corpus.documents():
        size = len(passage.values) if isinstance(passage, Ids) else len(str(passage))
        heapq.heappush(pool, (chance.random(), seen, size, passage))
        held, seen = held + size, seen + size
        while held - pool[0][2] > _MAX_CHARACTERS_PER_TOKEN * tokens:
            held -= heapq.heappop(pool)[2]
        if seen > limit:
            corpus.left_out.append(f"what follows its first {limit:,} characters")
            break
    yield from (passage for *_, passage in sorted(pool, reverse=True))
