"""What a data set's record holds: text, a chat, or token ids."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mxfp4_linear.errors import MXFP4Error

_KIND_OF_COLUMN = {  # in order of preference
    "messages": list,
    "text": str,
    "content": str,
    "conversations": list,
    "conversation": list,
}
# Alpaca's columns and their kin: those of the user's turn, and those of the assistant's.
_ASKING_COLUMNS = ("instruction", "prompt", "question")
_CONTEXT_COLUMNS = ("input", "context")
_ANSWER_COLUMNS = ("output", "response", "completion", "answer")
_MEDIA_COLUMNS = (
    *("image", "images", "image_path", "image_url", "pixel_values"),
    *("video", "videos", "audio", "audios"),
)
_ROLE_OF_SPEAKER = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_COLUMNS_SHOWN = 20
_PASSAGE_CHARACTERS = 1 << 13


class Chat(NamedTuple):
    messages: list[dict[str, Any]]


class Ids(NamedTuple):
    values: list[int]
    may_be_padded: bool  # they came with no attention mask


Document = str | Chat | Ids


def documents_of(record: Any, place: str, column: str | None = None) -> Iterator[Document]:
    """An empty record gives no document. A long text or a batch of token ids gives several."""
    if not isinstance(record, Mapping):
        yield from _documents(_listed(record), place)
        return
    values = {name: _listed(value) for name, value in record.items()}
    fields = {_plain(name): value for name, value in values.items()} | values
    if not column and (media := [n for n in _MEDIA_COLUMNS if not _is_empty(fields.get(n))]):
        raise MXFP4Error(
            f"{place} has {media[0]}, which the model would not be shown; "
            "to use the text alone, name its column with --text-column"
        )
    if column and _plain(column) != "input_ids":
        if column not in fields and _plain(column) not in fields:
            raise _unclear(record, f"{place} has no column {column!r}")
        yield from _documents(fields.get(column, fields.get(_plain(column))), place)
    elif isinstance(fields.get("input_ids"), list) and fields["input_ids"]:
        yield from _unmasked(fields["input_ids"], fields.get("attention_mask"), place)
    elif found := [  # merging data sets leaves empty the columns that a record lacks
        value
        for name, kind in _KIND_OF_COLUMN.items()
        if isinstance(value := fields.get(name), kind) and not _is_empty(value)
    ]:
        yield from _documents(found[0], place)
    elif turns := _turns(fields):
        yield Chat(turns)
    elif not has_text_column(name for name, value in fields.items() if _is_empty(value)):
        raise _unclear(record, f"{place} has no column that is clearly its text")


def has_text_column(names: Iterable[str], column: str | None = None) -> bool:
    known = (*_KIND_OF_COLUMN, *_ASKING_COLUMNS, "input_ids")
    return not set(map(_plain, names)).isdisjoint([_plain(column)] if column else known)


def is_one_record(value: Any) -> bool:
    """The items of a list are records, except that token ids or messages make one together."""
    return not isinstance(value, list) or _is_chat(value) or _is_ids(value)


def passages(pieces: Iterable[str], size: int = _PASSAGE_CHARACTERS) -> Iterator[str]:
    """Cut a text between lines or words, and end it with a blank line. Drop pages of space."""
    text, has_begun = "", False
    for piece in pieces:
        text, start = (text + piece if has_begun else piece.lstrip()), 0
        has_begun = has_begun or bool(text)
        while (stop := start + size) < len(text):
            cuts = (text.rfind(mark, start + size // 2, stop) for mark in "\n ")
            stop = next((cut for cut in cuts if cut > 0), stop)
            if not text[start:stop].isspace():
                yield text[start:stop]
            start = stop
        text = text[start:]
    if has_begun:
        yield text.rstrip() + "\n\n"


def _documents(value: Any, place: str) -> Iterator[Document]:
    if isinstance(value, str):
        # JSON can spell half of a surrogate pair, which no tokenizer accepts.
        yield from passages([value.encode(errors="replace").decode()])
    elif _is_chat(value):
        yield Chat([_message(message, place) for message in value])
    elif _is_ids(value):
        yield from _unmasked(value, None, place)
    elif value is not None:
        shown = json.dumps(value, default=str, skipkeys=True)[:60]
        raise MXFP4Error(f"{place} holds {shown}, which is not text, a chat or token ids")


def _unmasked(ids: Any, mask: Any, place: str) -> Iterator[Ids]:
    if not isinstance(ids, list) or not all(type(token) in (int, list) for token in ids):
        raise MXFP4Error(f"{place}: input_ids must be a list of integers; or pass --text-column")
    if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids)):
        raise MXFP4Error(f"{place}: attention_mask must be a list as long as input_ids")
    if any(isinstance(row, list) for row in ids):
        for row, row_mask in zip(ids, mask or [None] * len(ids), strict=True):
            yield from _unmasked(row, row_mask, place)
    elif kept := ids if mask is None else list(itertools.compress(ids, mask)):
        yield Ids(kept, may_be_padded=mask is None)


def _turns(fields: Mapping[str, Any]) -> list[dict[str, str]]:
    def joined(*names: str) -> str:
        texts = (fields[name].strip() for name in names if isinstance(fields.get(name), str))
        return "\n\n".join(filter(None, texts)).encode(errors="replace").decode()

    turns = {
        "system": joined("system", "system_prompt"),
        "user": joined(*_ASKING_COLUMNS, *_CONTEXT_COLUMNS),
        "assistant": joined(*_ANSWER_COLUMNS),
    }
    if not (joined(*_ASKING_COLUMNS) or (turns["user"] and turns["assistant"])):
        return []
    return [{"role": role, "content": content} for role, content in turns.items() if content]


def _is_empty(value: Any) -> bool:
    return value in (None, []) or (isinstance(value, str) and not value.strip())


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}
    )


def _is_chat(value: Any) -> bool:
    is_objects = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return is_objects and any(map(_is_message, value))


def _message(message: dict[str, Any], place: str) -> dict[str, Any]:
    if "role" not in message and "from" in message:  # ShareGPT
        message = {"role": message["from"], "content": message.get("value")}
    if media := next((key for key in _MEDIA_COLUMNS if not _is_empty(message.get(key))), None):
        raise MXFP4Error(f"{place}: a message has {media}, which is not text; remove that")
    role, content = _plain(message.get("role")), message.get("content") or ""
    message = message | {"role": _ROLE_OF_SPEAKER.get(role, role), "content": content}
    if role == "tool" or not isinstance(content, list | dict):
        return message
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise MXFP4Error(f"{place}: a message's content has parts that are not text; remove them")
    return message | {"content": "".join(map(str, texts))}


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _unclear(record: Mapping[Any, Any], problem: str) -> MXFP4Error:
    names = ", ".join(repr(name)[:40] for name in itertools.islice(record, _COLUMNS_SHOWN))
    return MXFP4Error(
        f"{problem}; its columns are {names or 'none'}. "
        "Name one with --text-column, or call it 'text'"
    )
