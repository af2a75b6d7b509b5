"""The files beside a checkpoint's weights that the model needs.

A source is often a training folder, and its copy gets published. So a file is copied only if a
library loads it by name, or if the model's configs or code name it.
"""

import codecs
import glob
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from mxfp4_linear.checkpoints.files import limits
from mxfp4_linear.checkpoints.files.hub import HubModel
from mxfp4_linear.checkpoints.files.tensor_files import (
    CONFIG_FILE,
    FileVersion,
    is_there,
    read_json,
    reading,
    refuse_lfs_pointer,
)

# What Transformers, sentence-transformers and the engines load by name, and the licence.
LOADED_BY_NAME = """
    generation_config.json chat_template.jinja chat_template.json processor_config.json
    preprocessor_config.json video_preprocessor_config.json audio_tokenizer_config.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json tekken.json
    vocab.json vocab.txt merges.txt dict.txt bpe.codes normalizer.json emoji.json byte_maps.json
    entity_vocab.json target_vocab.json vocab-src.json vocab-tgt.json prophetnet.tokenizer
    word_shape.json word_pronunciation.json source.spm target.spm *.tiktoken tiktoken.model
    tokenizer.model tokenizer.model.v* spiece.model spm.model spm_char.model sentencepiece.model
    sentencepiece.bpe.model modules.json config_sentence_transformers.json sentence_*_config.json
    router_config.json colbert_linear.pt sparse_linear.pt
    LICEN[CS]E LICEN[CS]E.* LICEN[CS]E[-_]* NOTICE NOTICE.* USE_POLICY.*
""".split()  # noqa: SIM905
_LOADED_FOLDERS = ("additional_chat_templates", "custom_generate", "*_tokenizer")
_LOADED_IN_A_FOLDER = (
    *LOADED_BY_NAME,
    *(CONFIG_FILE, "model*.safetensors*", "pytorch_model.bin", "*.jinja", "generate.py"),
)
_SUBMODULE_FOLDER = "*_[0-9]*_[A-Z]*"  # those of sentence-transformers' Router
_CLUTTER = (".*", "__pycache__", "__MACOSX")

_NAMING_FILES = (CONFIG_FILE, "*_config.json", "modules.json")
# A config may also record how the model was made.
_KEY_OF_THE_RUN = re.compile(
    "train|data|eval|valid|test|log|output|resume|cache|name_or_path|base_|wandb"
    "|secret|credential|passw|auth|api_key|hf_token"
)
_KEY_OF_A_FOLDER = re.compile(r"(^|_)(path|dir|folder|subfolder)$")
_CLASS_IN_A_MODULE = re.compile(r"(?P<module>[\w.]+)\.[A-Z]\w*")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_QUOTED_FILE = re.compile(r"""["']([\w/.-]+\.\w+)["']""")


class SideFiles:
    """`needed` has paths relative to the folder, and `left_out` the other names, with reasons."""

    def __init__(self, folder: Path, own: Collection[str], hub_model: HubModel | None) -> None:
        """`own` has the config and the weights, which a copy writes anew."""
        self.folder, self._own, self._hub_model = folder, own, hub_model
        self._remote = set(hub_model.file_names() if hub_model else ())
        self._listed: set[str] = set()
        self.needed: list[str] = []
        self.left_out: dict[str, str] = {}
        self._take_folder("", LOADED_BY_NAME, _LOADED_FOLDERS)
        self._take_what_it_names(CONFIG_FILE)
        for name in sorted(self._listed.difference(own, self.needed)):
            if not (name.endswith("/") and any(each.startswith(name) for each in self.needed)):
                self.left_out.setdefault(name, "the model does not need it")

    def _take_folder(self, name: str, files: Iterable[str], folders: Iterable[str]) -> None:
        path, prefix = self.folder / name, f"{name}/" if name else ""
        if self._leads_out(prefix):
            return
        inside = (each.removeprefix(prefix) for each in self._remote if each.startswith(prefix))
        entries = {"".join(each.partition("/")[:2]) for each in inside}
        with reading(path):
            local = filter(is_there, path.iterdir() if path.is_dir() else ())
            entries |= {each.name + "/" * each.is_dir() for each in local}
        for entry in sorted(entry for entry in entries if not is_clutter(entry)):
            self._listed.add(prefix + entry)
            if not entry.endswith("/"):
                if _matches(entry, files):
                    self._take_file(prefix + entry)
            elif _matches(entry[:-1], folders) and not (name and (path / entry).is_symlink()):
                self._take_folder(prefix + entry[:-1], _LOADED_IN_A_FOLDER, [_SUBMODULE_FOLDER])

    def _take_file(self, name: str) -> None:
        if name in self._own or name in self.needed or self._leads_out(name):
            return
        if self._hub_model and not (self.folder / name).exists():
            self._hub_model.fetch([glob.escape(name)], CONFIG_FILE)
        self.needed.append(name)
        self._take_what_it_names(name)

    def _take_what_it_names(self, name: str) -> None:
        for key, mentioned in _mentions(self.folder / name):
            relative = os.path.normpath(PurePosixPath(name).parent / mentioned)
            path = self.folder / relative
            if is_clutter(relative) or relative == "." or Path(relative).is_absolute():
                continue
            may_be_file = "." in mentioned or key.endswith("file")
            if may_be_file and (relative in self._remote or os.path.isfile(path)):  # noqa: PTH113
                self._take_file(relative)
            elif _KEY_OF_A_FOLDER.search(key) and f"{relative}/" in self._listed:
                self._take_folder(relative, _LOADED_IN_A_FOLDER, [_SUBMODULE_FOLDER])

    def _leads_out(self, name: str) -> bool:
        if is_outside := leads_out(self.folder / name, self.folder):
            self.left_out[name] = "a link that leads out of the source; put a copy in its place"
        return is_outside


def leads_out(path: Path, folder: Path) -> bool:
    """The hub's cache links each file of a snapshot to a blob, which is no way out."""
    source = folder.resolve()
    if path.is_symlink() and not path.is_dir():
        target = (path.parent / path.readlink()).parent.resolve()
        if target.name == "blobs" and source.is_relative_to(target.with_name("snapshots")):
            return False
    return not Path(os.path.realpath(path)).is_relative_to(source)


def copy_side_files(paths: Iterable[Path], source: Path, folder: Path) -> None:
    for path in paths:
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with reading(path):
            file = FileVersion.of(path)
            is_text = path.suffix in (".json", ".jinja") and file.size <= limits.JSON_BYTES
            with path.open("rb") as opened:
                content = opened.read(-1 if is_text else 100)
            refuse_lfs_pointer(content)
        if is_text:  # Transformers and the engines stop at a byte-order mark
            copy.write_bytes(content.removeprefix(codecs.BOM_UTF8))
        else:
            shutil.copyfile(path, copy)
        with reading(path):
            file.check()


def is_clutter(relative: str) -> bool:
    return any(_matches(part, _CLUTTER) for part in PurePosixPath(relative).parts)


def _mentions(path: Path) -> Iterator[tuple[str, str]]:
    """Yield what may be a file's or a folder's name in a config or in code, with its key."""
    if _matches(path.name, _NAMING_FILES):
        for key, value in _strings("", read_json(path, object)):
            named = _CLASS_IN_A_MODULE.fullmatch(value)
            yield key, f"{named['module'].replace('.', '/')}.py" if named else value
    elif path.suffix == ".py":
        with reading(path), path.open(encoding="utf-8", errors="replace") as file:
            code = file.read(limits.JSON_BYTES)
        yield from (("", name) for name in _QUOTED_FILE.findall(code))
        for dots, module, names in _RELATIVE_IMPORT.findall(code):
            package = Path("../" * (len(dots) - 1), *module.split("."))
            for each in (package, *(package / name for name in re.findall(r"\w+", names))):
                yield from (("", f"{each}{ending}") for ending in (".py", "/__init__.py"))


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if _KEY_OF_THE_RUN.search(key) or key == "quantization_config":
        return
    if isinstance(value, str) and value.isprintable():
        yield key, value
    elif isinstance(value, dict | list):
        for inner, each in value.items() if isinstance(value, dict) else ((key, v) for v in value):
            yield from _strings(inner, each)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
