"""`load_model`: an MXFP4 checkpoint as a Transformers model, with no code of its own."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import is_accelerate_available

from mxfp4_linear.checkpoints.files.checkpoint import CONFIG_FILE, Checkpoint, Location, read_json
from mxfp4_linear.checkpoints.files.destination import write_json
from mxfp4_linear.checkpoints.files.hub import HUB_OPTIONS
from mxfp4_linear.checkpoints.float_layer import check_finite
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.device import working_device
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, FLOAT_DTYPES
from mxfp4_linear.model.loader.filling import defer_quantized
from mxfp4_linear.model.loader.quantizer import LoadingConfig, StoredConfig
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.operation import checked_scheme
from mxfp4_linear.recipe.architectures import is_draft
from mxfp4_linear.recipe.names import summarize
from mxfp4_linear.recipe.selection import default_skip_reason

# These can name code on the hub, for Transformers to fetch and run.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation")
_OWN_ARGUMENTS = (
    *("config", "state_dict", "quantization_config", "subfolder", "variant", "gguf_file"),
    *("ignore_mismatched_sizes", "output_loading_info", "trust_remote_code"),
)
NO_WEIGHTS = torch.device("meta")  # for `build_model`, to check the model without reading any


def load_model(
    checkpoint: Location,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str | None = None,
    *,
    scheme: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Load an MXFP4 checkpoint from a folder, or from a hub name at a branch, tag or commit.

    `device` may be "auto", to spread the model over the GPUs. `dtype`, which is that of activations
    and unquantized weights, and `scheme` default to the checkpoint's. Further arguments go to
    `from_pretrained`.
    """
    scheme = None if scheme is None else checked_scheme(scheme)
    for name in filter(options.get, _OWN_ARGUMENTS):
        raise MXFP4Error(f"load_model takes no {name}=; for that, use from_pretrained")
    options = {name: value for name, value in options.items() if name not in _OWN_ARGUMENTS}
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    opened = Checkpoint.open(checkpoint, revision, **hub)
    if opened.has_adapter:
        raise MXFP4Error(
            f"{opened.folder}: the adapter beside the weights would be dropped; use "
            "from_pretrained, which loads it too, or move it away"
        )
    stored = QuantizedCheckpoint.require(opened)
    config = StoredConfig(opened.quantization_config)
    config.scheme = scheme or config.scheme
    defer = partial(defer_checkpoint, stored=stored, scheme=scheme)
    asked = options.pop("torch_dtype", dtype)
    named: dict[Any, Any] = {str(each).removeprefix("torch."): each for each in FLOAT_DTYPES}
    chosen = None if asked == "auto" else named.get(asked, asked)  # as `from_pretrained` takes it
    model = build_model(opened, device, chosen, defer, **options)
    model.config.quantization_config = model.hf_quantizer.quantization_config = config
    return model


def defer_checkpoint(
    skeleton: Skeleton, stored: QuantizedCheckpoint, scheme: str | None = None
) -> None:
    config = stored.checkpoint.text_config
    if unplaced := [
        name
        for name in defer_quantized(skeleton, stored, scheme)
        if not (is_draft(name, config) or default_skip_reason(name, BLOCK_SIZE))
    ]:
        raise MXFP4Error(f"the model in {CONFIG_FILE} has no place for {summarize(unplaced)}")


def build_model(
    checkpoint: Checkpoint,
    device: torch.device | str,
    dtype: torch.dtype | None,
    defer: Callable[[Skeleton], None],
    **options: Any,
) -> Any:
    """Have Transformers load the model, all but the layers that `defer` takes over."""
    if dtype not in (None, *FLOAT_DTYPES):
        raise MXFP4Error(f"dtype is {dtype!r}; use torch.bfloat16, torch.float16 or torch.float32")
    is_empty = device is NO_WEIGHTS
    device = device if device == "auto" or is_empty else working_device(device)
    # A device map needs Accelerate. Without it, the model loads on the CPU and then moves.
    is_mapped = device == "auto" or (str(device) != "cpu" and is_accelerate_available())
    config, kind = model_config(checkpoint), model_class(checkpoint)
    for name in [name for name in options if name in vars(config)]:
        setattr(config, name, options.pop(name))  # given a config, `from_pretrained` would not
    options = {"use_kernels": False, "device_map": device if is_mapped else None} | options

    class Config(LoadingConfig):
        def defer_layers(self, skeleton: Skeleton, checkpoint: Checkpoint | None) -> None:
            defer(skeleton)

    with ExitStack() as stack, naming(str(checkpoint.folder)):
        # Given the tensors, Transformers opens no file itself, so it meets no pickle and no code.
        paths = {t.path for t in checkpoint.tensors.values() if not is_empty}
        files = {path: stack.enter_context(safe_open(path, framework="pt")) for path in paths}
        held = {(path, name) for path, file in files.items() for name in file.keys()}  # noqa: SIM118
        state = {  # an adapter's file has other names
            name: files[t.path].get_slice(name)
            if (t.path, name) in held
            else torch.empty(t.shape, dtype=t.dtype, device=device)
            if is_empty
            else t.read()
            for name, t in checkpoint.tensors.items()
        }
        try:
            model, outcome = kind.from_pretrained(
                None,
                config=config,
                state_dict=state,
                quantization_config=Config(),
                dtype=dtype or _stored_dtype(config, checkpoint),
                ignore_mismatched_sizes=True,  # so as to name them below
                output_loading_info=True,
                **options,
            )
        except (MXFP4Error, MemoryError, torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:  # a model meets a bad config with whatever error comes
            raise MXFP4Error(
                f"Transformers cannot build it from {CONFIG_FILE} and the weights: {error!r}"
            ) from error
        _check_loaded(model, outcome)
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    if model.can_generate():
        model.generation_config = _generation_config(checkpoint)
    return model if options["device_map"] else model.to(device)


def model_config(checkpoint: Checkpoint) -> Any:
    with naming(str(checkpoint.folder / CONFIG_FILE)), tempfile.TemporaryDirectory() as folder:
        model_type = checkpoint.config.get("model_type")
        own = _own_class(checkpoint, "AutoConfig")
        if not (own or (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING)):
            raise MXFP4Error(
                f"Transformers {transformers.__version__} has no model_type {model_type!r}, and a "
                "checkpoint's own code is never run unasked; upgrade Transformers, use an engine, "
                "or give `convert` and `eval` --trust-remote-code"
            )
        write_json(Path(folder, CONFIG_FILE), _plain_config(checkpoint.config))
        try:
            if own:
                return own.from_pretrained(folder)
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each model checks its config with errors of its own
            raise MXFP4Error(f"Transformers rejects it: {' '.join(str(error).split())}") from error


def float_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """What a float checkpoint of this model holds, empty. None, if Transformers lacks the model."""
    if checkpoint.config.get("model_type") not in transformers.CONFIG_MAPPING:
        return {}
    config = model_config(checkpoint)
    with torch.device("meta"):
        model = _named_class(config)(config)
    return revert_weight_conversion(model, model.state_dict())


def model_class(checkpoint: Checkpoint) -> Any:
    config = model_config(checkpoint)
    with naming(str(checkpoint.folder)):
        return _own_class(checkpoint, "AutoModel") or _named_class(config)


def _own_class(checkpoint: Checkpoint, kind: str) -> Any:
    """Run the checkpoint's code, if the user trusts it and its `auto_map` has such a class."""
    stated = checkpoint.config.get("auto_map") if checkpoint.trusts_code else None
    entries = stated.items() if isinstance(stated, dict) else ()
    found = {key: str(value) for key, value in entries if key.startswith(kind)}
    if not found:
        return None
    names = checkpoint.config.get("architectures") or ()
    key = max(found, key=lambda key: (found[key].rpartition(".")[2] in names, "LM" in key))
    checkpoint.sort_other_files()  # fetches the code
    try:
        return get_class_from_dynamic_module(found[key], checkpoint.folder)
    except Exception as error:  # it may raise anything
        raise MXFP4Error(f"its own code, {found[key]}, does not load: {error!r}") from error


def _plain_config(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _plain_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config" and not any(name in key for name in _CODE_KEYS)
    }


def _named_class(config: Any) -> Any:
    for name in config.architectures if isinstance(config.architectures, list) else ():
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise MXFP4Error(f"{CONFIG_FILE} names no class of Transformers under 'architectures'")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _stored_dtype(config: Any, checkpoint: Checkpoint) -> torch.dtype:
    declared = (config.dtype, config.get_text_config().dtype)
    found = (tensor.dtype for tensor in checkpoint.tensors.values())
    return next((d for d in (*declared, *found) if d in FLOAT_DTYPES), torch.bfloat16)


def _check_loaded(model: Any, outcome: dict[str, Any]) -> None:
    """Transformers would fill a missing weight with random numbers."""
    for name, found, expected in sorted(outcome["mismatched_keys"]):
        raise MXFP4Error(
            f"{name} has shape {list(found)} in the checkpoint; the config implies {list(expected)}"
        )
    if missing := sorted(outcome["missing_keys"]):
        raise MXFP4Error(f"the checkpoint lacks {summarize(missing)}")
    for name, parameter in model.named_parameters():
        with naming(name):
            check_finite(parameter.detach())


def _generation_config(checkpoint: Checkpoint) -> Any:
    path = checkpoint.folder / "generation_config.json"
    stated = read_json(path) if path.exists() else None
    try:
        if stated is None:
            return transformers.GenerationConfig.from_model_config(model_config(checkpoint))
        return transformers.GenerationConfig.from_dict(stated)
    except Exception as error:  # it checks each setting with an error of its own
        raise MXFP4Error(
            f"{path if path.exists() else path.with_name(CONFIG_FILE)}: Transformers rejects its "
            f"settings for generation: {' '.join(str(error).split())}"
        ) from error
