"""Where text comes from: a file, a folder, a data set on the hub, or records in memory."""

import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxfp4_linear.calibration.data.files import (
    DATA_SUFFIXES,
    format_of,
    read_documents,
    using_datasets,
)
from mxfp4_linear.calibration.data.records import Document, documents_of
from mxfp4_linear.checkpoints.files.hub import local_path
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.recipe.names import summarize

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<subset>.+))?", re.ASCII)
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_(infos?|dict)|state)\.json")
_SPLITS = ("train", "test", "validation", "valid", "val", "dev")

Text = str | os.PathLike[str] | Iterable[Any]


@dataclass
class Corpus:
    text: Text
    column: str | None = None
    held_out: bool = False  # take a data set's test split before its training split
    read: list[str] = field(default_factory=list, init=False)  # the files or the split, so far
    left_out: list[str] = field(default_factory=list, init=False)

    def __str__(self) -> str:
        return str(self.text) if isinstance(self.text, str | os.PathLike) else "the text"

    @property
    def hub_name(self) -> re.Match[str] | None:
        is_name = isinstance(self.text, str) and not os.path.lexists(local_path(self.text))
        match = _HUB_NAME.fullmatch(str(self.text)) if is_name else None
        return match if match and format_of(Path(match["name"])) not in DATA_SUFFIXES else None

    def documents(self) -> Generator[Document, None, None]:
        self.read, self.left_out = [], []
        if hub := self.hub_name:
            with naming(str(self)):
                yield from self._documents(self._streamed(hub["name"], hub["subset"]))
        elif not isinstance(self.text, str | os.PathLike):
            yield from self._documents(_as_records(self.text))
        elif os.path.isdir(path := local_path(self.text)):  # noqa: PTH112
            for name in self._files_in(path):
                self.read.append(name)
                yield from read_documents(path / name, self.column)
        else:
            yield from read_documents(path, self.column)

    def _documents(self, records: Iterable[Any]) -> Iterator[Document]:
        for number, record in enumerate(records, start=1):
            yield from documents_of(record, f"record {number} of the text", self.column)

    def _streamed(self, name: str, subset: str | None) -> Iterator[Any]:
        with using_datasets("there is no such file, and the hub gave no such data set") as datasets:
            options = {}
            if subset and subset in datasets.get_dataset_config_names(name):
                options = {"name": subset}
            elif subset:
                is_file = format_of(Path(subset)) in DATA_SUFFIXES
                options = {"data_files" if is_file else "data_dir": subset}
            splits = datasets.load_dataset(name, streaming=True, **options)
        with using_datasets("the download failed"):
            for split in self._of_split(list(map(str, splits))):
                self.read.append(f"the split {split}")
                yield from splits[split].decode(False)

    def _files_in(self, folder: Path) -> list[str]:
        paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
        is_data = {
            str(path): format_of(path) in DATA_SUFFIXES
            and not _NOT_DATA.fullmatch(path.name.lower())
            for path in paths
        }
        if not any(is_data.values()):
            raise MXFP4Error(f"{self}: it holds no file that ends in {', '.join(DATA_SUFFIXES)}")
        self.left_out = [name for name in is_data if not is_data[name]]
        return self._of_split([name for name in is_data if is_data[name]])

    def _of_split(self, names: list[str]) -> list[str]:
        """Names are of splits only if most are, which one `blood-test.txt` among essays is not."""
        words = {name: set(re.split(r"[^a-z]+", name.lower())) for name in names}
        if 2 * sum(not each.isdisjoint(_SPLITS) for each in words.values()) > len(names):
            for split in (*_SPLITS[1:], _SPLITS[0]) if self.held_out else _SPLITS[:1]:
                if chosen := [name for name in names if split in words[name]]:
                    self.left_out += [name for name in names if split not in words[name]]
                    return chosen
        return names

    def account(self) -> str:
        """Say what `documents` has read."""
        read = f" ({summarize(self.read)})" if self.read else ""
        return f"{self}{read}" + (f", but not {summarize(self.left_out)}" if self.left_out else "")


def _as_records(records: Any) -> Iterable[Any]:
    if isinstance(records, Mapping):
        return [records]
    if hasattr(records, "ndim"):
        return [{"input_ids": records}]
    if not isinstance(records, Iterable):
        raise MXFP4Error(f"{records!r} is not a path, a data set's name or a list of records")
    return records
