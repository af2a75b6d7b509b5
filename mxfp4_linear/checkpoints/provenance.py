"""What a checkpoint says of its own making: an entry in its config, and its model card.

Both get published, so neither holds a local path.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from mxfp4_linear import __version__
from mxfp4_linear.checkpoints.files.checkpoint import MODEL_CARD, Checkpoint
from mxfp4_linear.checkpoints.files.side_files import leads_out
from mxfp4_linear.checkpoints.files.tensor_files import CONFIG_FILE, reading
from mxfp4_linear.checkpoints.writer import Output
from mxfp4_linear.errors import MXFP4Error

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<revision>[^/]+)")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(?P<metadata>.*?)\n---", re.DOTALL)
_MAX_CARD_CHARACTERS = 1 << 20
# They are true of the source alone.
_STALE_METADATA = ("model-index", "base_model_relation", "new_version", "quantized_by", "doi")
_STALE_TAGS = re.compile(
    r"onnx|gguf|openvino|coreml|mlx|transformers\.js|(nv|mx)?fp[48]|int[48]|\d+-bit|base_model:.*"
)
_LOCAL_PATH = re.compile(r"([~.]{0,2}/|[A-Za-z]:\\)[^\n]*")
_USES = {
    "engines": "vllm serve MODEL --quantization mxfp4_linear\n"
    "python -m sglang.launch_server --model-path MODEL --quantization mxfp4_linear",
    "transformers": 'from mxfp4_linear import load_model\n\nmodel = load_model("MODEL", "cuda")',
    "diffusers": "from diffusers import AutoModel\n"
    "from mxfp4_linear import quantize_model  # teaches diffusers the format\n\n"
    'model = AutoModel.from_pretrained("MODEL")',
}


def hub_origin(checkpoint: Checkpoint) -> dict[str, str]:
    """The source's name and commit, if it lies in the hub's cache."""
    found = _SNAPSHOT.fullmatch(checkpoint.folder.absolute().as_posix())
    return (
        {"name": found["name"].replace("--", "/"), "revision": found["revision"]} if found else {}
    )


def record(checkpoint: Checkpoint, recipe: dict[str, Any]) -> dict[str, Any]:
    return {"version": __version__, "source": hub_origin(checkpoint) or None, "recipe": recipe}


def source_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """The front matter of the source's card, which has its licence."""
    if checkpoint.hub_model:
        checkpoint.hub_model.fetch([MODEL_CARD], CONFIG_FILE)
    path = checkpoint.folder / MODEL_CARD
    if not path.is_file() or leads_out(path, checkpoint.folder):
        return {}
    with reading(path), path.open(encoding="utf-8-sig", errors="replace") as file:
        found = _FRONT_MATTER.match(file.read(_MAX_CARD_CHARACTERS))
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            if isinstance(
                metadata := yaml.safe_load(found["metadata"] if found else "") or {}, dict
            ):
                return metadata
        raise MXFP4Error("its metadata, with the licence, is not valid YAML; correct or remove it")


def model_card(
    checkpoint: Checkpoint, metadata: dict[str, Any], output: Output | None, recipe: dict[str, Any]
) -> str:
    """Without `output`, it is the card of a dequantized model."""
    metadata = {
        key: [each for each in value if not _is_path(each)] if isinstance(value, list) else value
        for key, value in metadata.items()
        if key not in _STALE_METADATA and not _is_path(value)
    }
    if metadata.get("library_name") == "peft":  # the card of an adapter that is now merged
        metadata["library_name"] = "transformers"
    for key in ("base_model", "datasets"):  # trainers write paths there
        if names := [name for name in _listed(metadata.pop(key, None)) if _is_on_the_hub(name)]:
            metadata[key] = names
    tags = [tag for tag in _listed(metadata.get("tags")) if not _STALE_TAGS.fullmatch(tag.lower())]
    metadata["tags"] = list(dict.fromkeys([*tags, *["mxfp4"] * bool(output)]))
    source = "its source"
    if name := hub_origin(checkpoint).get("name"):
        metadata["base_model"], source = [name], f"[{name}](https://huggingface.co/{name})"
        if output:
            metadata["base_model_relation"] = "finetune" if recipe.get("adapter") else "quantized"
    front = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    text = (
        _description(source, output, recipe) if output else f"This is {source}, decoded from MXFP4."
    )
    return f"---\n{front}---\n\n{text}\n\nThe licence and terms of {source} apply.\n"


def _description(source: str, output: Output, recipe: dict[str, Any]) -> str:
    rows = {
        "Scheme": ", ".join(sorted(set(output.precisions.values()))),
        "Rounding": "calibrated"
        if recipe.get("calibration")
        else "as in the source"
        if recipe.get("rewritten")
        else "round-to-nearest",
        "Format": output.format_name,
        "Layers": f"{len(output.operations)} in MXFP4, "
        + f"{len(output.fp8)} in FP8, " * bool(output.fp8)
        + f"{len(output.skipped)} in float",
    }
    uses = (
        [("python", "diffusers")]
        if output.format_name == "diffusers"
        else [("sh", "engines"), ("python", "transformers")]
    )
    adapter = ", with an adapter merged in," if recipe.get("adapter") else ""
    needs = " Its weights are rotated, so it runs only with that package." * output.rotate
    return "\n\n".join(
        [
            f"This is {source}{adapter} in MXFP4, made by mxfp4-linear {__version__}.{needs}",
            "\n".join(
                ["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in rows.items())]
            ),
            "To run it, install that package, and put this model's name or folder for `MODEL`:",
            *(f"```{language}\n{_USES[use]}\n```" for language, use in uses),
        ]
    )


def _listed(value: Any) -> list[str]:
    return [
        each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)
    ]


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_LOCAL_PATH.fullmatch(value))


def _is_on_the_hub(name: str) -> bool:
    is_name = _HUB_NAME.fullmatch(name) or re.fullmatch(r"[\w-]+", name)
    return bool(is_name) and not (Path(name).exists() or name.endswith((".json", ".jsonl", ".csv")))
