"""A checkpoint's files: opening them, and checking that they belong together."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from mxfp4_linear.checkpoints.files import limits, side_files
from mxfp4_linear.checkpoints.files.hub import (
    HubModel,
    Location,
    as_hub_model,
    local_path,
    refuse_other_formats,
)
from mxfp4_linear.checkpoints.files.tensor_files import (
    CONFIG_FILE,
    FileVersion,
    StoredTensor,
    described_tensors,
    is_there,
    read_header,
    read_json,
    reading,
)
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.recipe.architectures import is_draft
from mxfp4_linear.recipe.names import natural_order

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
MODEL_CARD = "README.md"

_VARIANT = re.compile(r"(diffusion_pytorch_)?model\.\w+\.safetensors")
SMOOTHING_FILE = "smoothing/factors.safetensors"  # engines load every such file at the top

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_MODELOPT_FILE = "hf_quant_config.json"
_DRAFT_FILES = ("*mtp*.safetensors", "*draft*.safetensors", "*nextn*.safetensors")
_DESCRIPTIONS = (
    *(CONFIG_FILE, INDEX_FILE, SMOOTHING_FILE, _MODELOPT_FILE, ADAPTER_FILES[0]),
    *side_files.LOADED_BY_NAME,
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    descriptions: list[FileVersion] = field(default_factory=list)  # the config and the index
    hub_model: HubModel | None = None
    trusts_code: bool = False  # the user lets its own code run

    @classmethod
    def open(
        cls, location: Location, revision: str | None = None, headers_only: bool = False, **hub: Any
    ) -> "Checkpoint":
        """Open a folder or a hub name. Only headers are read, and with `headers_only` fetched."""
        hub_model = as_hub_model(location, revision, **hub)
        if hub_model and headers_only:
            return cls._from_hub_headers(hub_model)
        folder = _download(hub_model) if hub_model else local_path(location)
        descriptions = []
        for path in (folder / CONFIG_FILE, _index(folder)):
            with reading(path):
                descriptions += [FileVersion.of(path)] if path.exists() else []
        files = weight_files(folder)
        checkpoint = cls.from_files(files, read_config(folder))
        tensors = checkpoint.tensors | checkpoint._drafts_beside(files)
        return replace(checkpoint, tensors=tensors, descriptions=descriptions, hub_model=hub_model)

    @classmethod
    def _from_hub_headers(cls, model: HubModel) -> "Checkpoint":
        folder = model.fetch(_DESCRIPTIONS, CONFIG_FILE)
        tensors: dict[str, StoredTensor] = {}
        metadata: dict[str, str] = {}
        if not {WEIGHTS_FILE, INDEX_FILE}.intersection(names := model.file_names()):
            refuse_other_formats(names)
        for name, file in model.headers().items():
            header = {key: vars(entry) for key, entry in file.tensors.items()}
            tensors |= described_tensors(header, FileVersion.absent(folder / name))
            metadata |= file.metadata
        ordered = {name: tensors[name] for name in sorted(tensors, key=natural_order)}
        return cls(folder, read_config(folder), ordered, metadata, hub_model=model)

    @classmethod
    def from_files(cls, files: Sequence[Path], config: dict[str, Any]) -> "Checkpoint":
        tensors: dict[str, StoredTensor] = {}
        metadata: dict[str, str] = {}
        for path in files:
            found, more_metadata = read_header(path)
            if repeated := min(found.keys() & tensors.keys(), default=None):
                raise MXFP4Error(f"{repeated} is in both {tensors[repeated].path} and {path}")
            tensors |= found
            metadata |= more_metadata
        folder = files[0].parent
        if files[0].name != _whole_file(folder) and files[0] in _shards(folder):
            _check_index(folder, tensors)
        ordered = {name: tensors[name] for name in sorted(tensors, key=natural_order)}
        return cls(folder, config, ordered, metadata)

    @property
    def nbytes(self) -> int:
        return sum(tensor.spec.nbytes for tensor in self.tensors.values())

    @property
    def weights_file(self) -> str:
        return DIFFUSERS_FILE if self.is_diffusers else WEIGHTS_FILE

    @property
    def is_diffusers(self) -> bool:
        return "_class_name" in self.config and "model_type" not in self.config

    @property
    def text_config(self) -> dict[str, Any]:
        return text_config(self.config)

    @property
    def quantization_config(self) -> Any:
        stated = self.config.get("quantization_config") or self.text_config.get(
            "quantization_config"
        )
        # DeepSeek-V4 says that its experts are MXFP4 outside this entry, or not at all.
        usual = "fp4" if self.text_config.get("model_type") == "deepseek_v4" else None
        if isinstance(stated, dict) and (experts := self.text_config.get("expert_dtype", usual)):
            return {"expert_dtype": experts} | stated
        return stated

    def side_files(self) -> list[Path]:
        """The tokenizer and the like: the files beside the weights that are already at hand."""
        patterns = (*side_files.LOADED_BY_NAME, "additional_chat_templates/*.jinja")
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern))

    def sort_other_files(self) -> tuple[list[Path], dict[str, str]]:
        """Return all files that a copy carries over, fetched, and those left out, with reasons."""
        own = {
            CONFIG_FILE,
            MODEL_CARD,
            _index(self.folder).name,
            *(tensor.path.name for tensor in self.tensors.values()),
        }
        files = side_files.SideFiles(self.folder, own, self.hub_model)
        return [self.folder / name for name in files.needed], files.left_out

    @property
    def has_adapter(self) -> bool:
        """Transformers loads an adapter beside the weights as a part of the model."""
        config, *weights = ADAPTER_FILES
        if not (self.folder / config).exists():
            return False
        remote = self.hub_model.file_names() if self.hub_model else []
        return any(name in remote or is_there(self.folder / name) for name in weights)

    def check_unchanged(self) -> None:
        for file in {*self.descriptions, *(tensor.file for tensor in self.tensors.values())}:
            with reading(file.path):
                file.check()

    def _drafts_beside(self, files: Sequence[Path]) -> dict[str, StoredTensor]:
        """Some releases keep their draft blocks in a file that the index does not list."""
        drafts: dict[str, StoredTensor] = {}
        for path in sorted(set(filter(is_there, self.folder.glob("*.safetensors"))) - set(files)):
            try:
                found, _ = read_header(path)
            except MXFP4Error:
                if any(map(path.match, _DRAFT_FILES)) and not side_files.is_clutter(path.name):
                    raise
                continue
            if all(is_draft(name, self.text_config) for name in found):
                drafts |= {name: t for name, t in found.items() if name not in self.tensors}
        return drafts


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of a multimodal config, or else the whole config."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG_FILE)
    with naming(str(folder / CONFIG_FILE)):
        limits.check_sizes(config)
    if isinstance(of_mlx := config.get("quantization"), dict) and "bits" in of_mlx:
        config.setdefault("quantization_config", of_mlx)
    is_described = any(part.get("quantization_config") for part in (config, text_config(config)))
    if not is_described and (folder / _MODELOPT_FILE).exists():  # as older ModelOpt exports are
        described = read_json(folder / _MODELOPT_FILE).get("quantization")
        if isinstance(described, dict) and described.get("quant_algo"):
            config["quantization_config"] = described | {"quant_method": "modelopt"}
    return config


def weight_files(folder: Path) -> list[Path]:
    """Return the files that Transformers would load, never whatever else lies beside them."""
    if is_there(whole := folder / _whole_file(folder)):
        return [whole]
    if shards := _shards(folder):
        return shards
    with reading(folder):
        names = sorted(path.name for path in folder.iterdir())
        if any(re.search(r"-of-\d+\.safetensors$", name) for name in names):
            raise MXFP4Error(f"{INDEX_FILE}, which lists the shards, is missing")
        if "model_index.json" in names:
            raise MXFP4Error(
                "this is a pipeline; give the folder of one model, such as transformer/"
            )
        if ADAPTER_FILES[0] in names:
            raise MXFP4Error("this is only an adapter; give its base model, and this as --adapter")
        for name in filter(_VARIANT.fullmatch, names):
            usual = f"{name.partition('.')[0]}.safetensors"
            raise MXFP4Error(f"{name} is a variant; to use it, link or copy it to {usual}")
        if not any(name.startswith("pytorch_model") for name in names):
            refuse_other_formats(names)
        if pickles := [name for name in names if name.endswith(_PICKLE_SUFFIXES)]:
            raise MXFP4Error(
                f"there is no {WEIGHTS_FILE}, and {pickles[0]} is a pickle, which can run code and "
                "is never loaded; save the model as safetensors first"
            )
        raise MXFP4Error(f"there is no {WEIGHTS_FILE} and no {INDEX_FILE}")


def _whole_file(folder: Path) -> str:
    """The name of the weights if one file holds them all."""
    is_diffusers = any(is_there(folder / f"{DIFFUSERS_FILE}{end}") for end in ("", ".index.json"))
    return DIFFUSERS_FILE if is_diffusers else WEIGHTS_FILE


def _index(folder: Path) -> Path:
    return folder / f"{_whole_file(folder)}.index.json"


def _weight_map(folder: Path) -> dict[str, str]:
    path = _index(folder)
    weight_map = read_json(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise MXFP4Error(f"{path}: there is no weight_map that lists the shards")
    for name in {str(name) for name in weight_map.values()}:
        # Judged by spelling, because the hub's cache links every file to another folder.
        if PureWindowsPath(name).name != name or name in ("", "..") or not name.isprintable():
            raise MXFP4Error(f"{path}: the shard {name!r} lies outside the checkpoint's folder")
    return {tensor: str(name) for tensor, name in weight_map.items()}


def _shards(folder: Path) -> list[Path]:
    if not is_there(_index(folder)):
        return []
    return [folder / name for name in sorted(set(_weight_map(folder).values()))]


def _check_index(folder: Path, tensors: dict[str, StoredTensor]) -> None:
    for name, shard in _weight_map(folder).items():
        if name not in tensors:
            raise MXFP4Error(f"{folder / shard}: {name} is missing, though the index lists it")


def _download(model: HubModel) -> Path:
    folder = model.fetch([*_DESCRIPTIONS, WEIGHTS_FILE, *_DRAFT_FILES], CONFIG_FILE)
    if not (folder / WEIGHTS_FILE).exists():
        if not (shards := _shards(folder)):
            refuse_other_formats(model.file_names())
            raise MXFP4Error(
                f"{model.name}: no safetensors weights were found, and pickles are never loaded"
            )
        model.fetch([glob.escape(shard.name) for shard in shards], CONFIG_FILE)
    return folder
