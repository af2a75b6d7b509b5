"""The records of one file, read as they are needed.

Parquet and Arrow go through `datasets`. Its JSON and CSV loaders hold a whole array or cell in
memory, turn text that looks like a date into one, and refuse records that are bare lists, so those
two go through the standard library.
"""

import bz2
import csv
import glob
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mxfp4_linear.calibration.data.records import (
    Document,
    documents_of,
    has_text_column,
    is_one_record,
    passages,
)
from mxfp4_linear.checkpoints.files.tensor_files import reading, refuse_lfs_pointer
from mxfp4_linear.errors import MXFP4Error

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON, _TABLES, _COLUMNAR = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
DATA_SUFFIXES = (*_JSON, *_TABLES, *_COLUMNAR, ".txt", ".md", ".rst")

MAX_RECORD_CHARACTERS = 1 << 24
_CHUNK = 1 << 16
_SEPARATORS, _ARRAY_OF_RECORDS = (
    re.compile(r"[\s,]*"),
    re.compile(r'\[\s*(?!\{\s*"(role|from)")[\[{"]'),
)
_MAX_TITLE_LINES = 8  # spreadsheets put them above the header
_REMEDY = "save it as plain text in UTF-8, or name it for what it is, such as .parquet or .json.gz"


def format_of(path: Path) -> str:
    """The suffix, apart from any that says how the file is compressed."""
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def read_documents(path: Path, column: str | None) -> Iterator[Document]:
    kind = format_of(path)
    with reading(path), _opened(path) as text:
        chunks: Iterator[str] = map(_checked, iter(partial(text.read, _CHUNK), ""))
        if kind in _COLUMNAR:
            records = _columnar_records(path, kind)
        elif kind in _TABLES:
            records = _table_records(text, column)
        else:
            first = next(chunks, "")
            chunks = itertools.chain([first], chunks)
            if kind not in _JSON and not re.match(r'\s*\{\s*"[^"\n]*"\s*:', first):
                if column:
                    raise MXFP4Error(f"it is plain text, which has no column {column!r}")
                yield from passages(chunks)
                return
            records = _json_records(chunks)
        for number, record in enumerate(records, start=1):
            yield from documents_of(record, f"record {number}", column)


@contextmanager
def using_datasets(problem: str) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise MXFP4Error(
            "reading it needs the datasets library; run `pip install datasets`"
        ) from None
    try:
        yield datasets
    except MXFP4Error:
        raise
    except Exception as error:  # it raises those of Arrow and of its HTTP library, which vary
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise MXFP4Error(f"{problem} ({cause})") from None


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            refuse_lfs_pointer(start := stream.peek(64))
            yield io.TextIOWrapper(stream, json.detect_encoding(start))
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        raise MXFP4Error(
            f"unreadable encoding: {near!r} is not {error.encoding}; {_REMEDY}"
        ) from None
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise MXFP4Error(f"cannot decompress it ({error}); download or copy it again") from None


def _checked(text: str) -> str:
    if "\0" in text:
        raise MXFP4Error(f"unreadable encoding: it is binary; {_REMEDY}")
    return text.replace("\ufeff", "")  # joined files have a byte-order mark at the start of each


def _columnar_records(path: Path, kind: str) -> Iterator[Any]:
    with using_datasets(f"not valid {kind[1:].title()}") as datasets:
        options = {"data_files": glob.escape(str(path.absolute())), "split": "train"}
        yield from datasets.load_dataset(kind[1:], streaming=True, **options).decode(False)


def _json_records(chunks: Iterator[str]) -> Iterator[Any]:
    """Values one after another, of which an array's items are records."""
    decode, buffer, start, line, in_array = json.JSONDecoder().raw_decode, "", 0, 1, False
    while True:
        start = _SEPARATORS.match(buffer, start).end()  # type: ignore[union-attr]
        if in_array and buffer.startswith("]", start):
            start, in_array = start + 1, False
            continue
        try:
            value, start = decode(buffer, start)
        except (ValueError, RecursionError) as error:
            size = len(buffer) - start
            if size > _CHUNK and not in_array and _ARRAY_OF_RECORDS.match(buffer, start):
                start, in_array = start + 1, True  # rather than hold it whole
                continue
            more = "".join(itertools.islice(chunks, 1 + size // _CHUNK))
            if size > MAX_RECORD_CHARACTERS or (not more and (size or in_array)):
                cause = getattr(error, "msg", "it is nested too deeply")
                line += buffer.count("\n", 0, getattr(error, "pos", start))
                too_long = f", or its record has over {MAX_RECORD_CHARACTERS:,} characters" * bool(
                    more
                )
                raise MXFP4Error(f"line {line} is not valid JSON ({cause}){too_long}") from None
            if not more:
                return
            line += buffer.count("\n", 0, start)
            buffer, start = buffer[start:] + more, 0
        else:
            yield from [value] if in_array or is_one_record(value) else value


def _table_records(text: io.TextIOWrapper, column: str | None) -> Iterator[dict[str, str]]:
    lines = map(_checked, iter(partial(text.readline, 2 * MAX_RECORD_CHARACTERS), ""))
    top = list(itertools.islice(lines, _MAX_TITLE_LINES))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    headers = (
        (skipped, delimiter)
        for skipped, line in enumerate(top)
        for delimiter in sorted(",;\t|", key=line.count, reverse=True)
        if has_text_column((name.strip('"') for name in line.strip().split(delimiter)), column)
    )
    # Without a known column, the first record gets the message that lists those there are.
    skipped, delimiter = next(headers, (0, max(",;\t|", key="".join(top[:1]).count)))
    rows = csv.reader(itertools.chain(top[skipped:], lines), delimiter=delimiter, strict=True)
    done = 0
    try:
        names = next(rows, [])
        done = rows.line_num
        for cells in rows:
            if any(cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
            if any(cells):
                yield dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            done = rows.line_num
    except csv.Error as error:
        raise MXFP4Error(
            f"the row on line {skipped + done + 1} is not valid CSV ({error}); put quotes around a "
            f"cell that holds {delimiter!r} or starts with a quote, and double each quote inside it"
        ) from None
