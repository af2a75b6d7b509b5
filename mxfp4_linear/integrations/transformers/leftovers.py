"""What a model's checkpoint holds beside the model, and `save_pretrained` alone would drop."""

import logging
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors.torch import save_file

from mxfp4_linear.checkpoints.files.checkpoint import (
    CONFIG_FILE,
    INDEX_FILE,
    SMOOTHING_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    read_json,
    weight_files,
)
from mxfp4_linear.checkpoints.files.destination import write_json
from mxfp4_linear.checkpoints.files.side_files import copy_side_files
from mxfp4_linear.checkpoints.files.tensor_files import FileVersion
from mxfp4_linear.checkpoints.reader import LayerTensors, QuantizedCheckpoint, StoredLayer
from mxfp4_linear.checkpoints.writer import Tensors
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.recipe.architectures import is_draft, stated_size
from mxfp4_linear.recipe.names import summarize

_DRAFT_FILE = "model-mtp.safetensors"
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", "k_proj.output_scale", "v_proj.output_scale")
# Tokenizers and processors save themselves, and an old file of theirs could override a new one.
_SAVED_BY_OTHERS = (
    *("*token*", "vocab*", "merges*", "*.model", "*chat_template*", "*processor*"),
    *("generation_config.json", "smoothing"),
)


@dataclass
class Drafts:
    """Blocks for speculative decoding, which engines run and Transformers does not load."""

    layers: dict[str, LayerTensors] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)  # all else, as it is to be written
    float_layers: list[str] = field(default_factory=list)
    files: set[FileVersion] = field(default_factory=set)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Drafts":
        drafts, config = cls(), checkpoint.text_config
        if not any(is_draft(name, config) for name in checkpoint.tensors):
            return drafts
        stored = QuantizedCheckpoint(checkpoint)
        quantized = set(stored.names)
        for name, members in stored.members.items():
            if not is_draft(f"{name}.", config):
                continue
            drafts.files |= {tensor.file for tensor in members.values()}
            layer = stored.layer(name) if name in quantized else None
            if isinstance(layer, StoredLayer):
                drafts.layers[name] = layer.read()
                continue
            kept = {m: t.read() for m, t in members.items() if layer is None or m == "bias"}
            kept |= {"weight": layer.read().bfloat16()} if layer else {}
            drafts.tensors |= {f"{name}.{member}": tensor for member, tensor in kept.items()}
            drafts.float_layers += [name] * any(tensor.ndim > 1 for tensor in kept.values())
        return drafts


@dataclass
class Leftovers:
    drafts: Drafts = field(default_factory=Drafts)
    source: Path = Path()
    files: list[Path] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # with reasons

    @classmethod
    def of(cls, model: Any) -> "Leftovers":
        """Read them from where the model was loaded. Nothing is downloaded."""
        config = model.config.get_text_config().to_dict()
        holds_drafts = any(is_draft(name, config) for name, _ in model.named_parameters())
        try:
            checkpoint = Checkpoint.open(_source_folder(model))
            if checkpoint.text_config.get("model_type") != config.get("model_type"):
                raise MXFP4Error(f"{checkpoint.folder} now holds another model")
        except MXFP4Error as error:
            if stated_size(config, "draft blocks") and model.name_or_path and not holds_drafts:
                warnings.warn(f"any draft (MTP) blocks are left out: {error}", stacklevel=4)
            return cls()
        carried, left_out = checkpoint.sort_other_files()
        files = [
            path
            for path in carried
            if not any(
                map(Path(path.relative_to(checkpoint.folder).parts[0]).match, _SAVED_BY_OTHERS)
            )
        ]
        if cache_scales := [name for name in checkpoint.tensors if name.endswith(_CACHE_SCALES)]:
            left_out[summarize(cache_scales)] = "KV-cache scales, which the model does not load"
        drafts = Drafts() if holds_drafts else Drafts.read(checkpoint)
        return cls(drafts, checkpoint.folder, files, left_out)

    def stale_files(self, folder: Path) -> list[Path]:
        """The weights of an earlier checkpoint in `folder`, with any file of drafts."""
        files = [folder / name for name in (WEIGHTS_FILE, INDEX_FILE, _DRAFT_FILE, SMOOTHING_FILE)]
        files += folder.glob("model-?????-of-?????.safetensors")
        with suppress(MXFP4Error):
            files += weight_files(folder)
        own = (file.path for file in self.drafts.files if _version(file.path) == file)
        return files + [folder / p.name for p in own if p.parent.resolve() == folder.resolve()]

    def add_to(self, stage: Path, folder: Path, drafts: Tensors) -> None:
        """Complete what Transformers wrote to `stage`, which is on its way to `folder`."""
        if drafts:
            tensors = {name: tensor.contiguous() for name, tensor in drafts.items()}
            save_file(tensors, stage / _DRAFT_FILE, {"format": "pt"})
            if (stage / INDEX_FILE).exists():
                index = read_json(stage / INDEX_FILE)
                index["weight_map"] |= dict.fromkeys(drafts, _DRAFT_FILE)
                write_json(stage / INDEX_FILE, index)
        if self.source.resolve() == folder.resolve():
            return
        names = [path.relative_to(self.source) for path in self.files]
        names = [name for name in names if not any((f / name).exists() for f in (stage, folder))]
        copy_side_files([self.source / name for name in names], self.source, stage)
        left_out = [f"{name!r} ({why})" for name, why in self.left_out.items()]
        for heading, listed in (
            ("Copied to", [repr(str(n)) for n in names]),
            ("Left out of", left_out),
        ):
            if listed:
                logging.getLogger(__name__).warning("%s %s: %s", heading, folder, ", ".join(listed))


def _source_folder(model: Any) -> Path:
    name = str(model.name_or_path)
    if name and Path(name).is_dir():
        return Path(name)
    try:
        revision = getattr(model.config, "_commit_hash", None)
        cached = try_to_load_from_cache(name, CONFIG_FILE, revision=revision)
    except ValueError:  # it is no hub name either
        cached = None
    if not isinstance(cached, str):
        raise MXFP4Error(f"the model's source, {name!r}, is no longer there")
    return Path(cached).parent


def _version(path: Path) -> FileVersion | None:
    return FileVersion.of(path) if path.exists() else None
