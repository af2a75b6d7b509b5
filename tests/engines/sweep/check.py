"""One architecture's way from Transformers, through `convert`, into vLLM."""

import os

import torch
from transformers.models.auto import modeling_auto
from vllm import ModelRegistry

from mxfp4_linear import load_model
from mxfp4_linear.checkpoints.formats import gpt_oss
from mxfp4_linear.convert import convert
from mxfp4_linear.integrations.serving.settings import SCHEME_VARIABLE
from mxfp4_linear.model.linears import mxfp4_layers
from mxfp4_linear.model.scan import scan
from mxfp4_linear.operation import DEFAULT_SCHEME
from mxfp4_linear.recipe.recipe import Recipe
from tests.engines import models
from tests.engines.sweep import layers, limits, recurrences, stand_ins, tiny
from tests.engines.sweep.options import assert_takes_options
from tests.engines.vllm_driver import running

# vLLM registers these under the names that their labs gave them.
_RENAMED = ("BailingHybridForCausalLM",)


def architectures():
    built = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    return sorted(built.intersection([*ModelRegistry.get_supported_archs(), *_RENAMED]))


def check(architecture, folder):
    """Raise an error unless it is served rightly. Return why `convert` left layers in float."""
    source, converted = folder / "source", folder / "converted"
    original = tiny.write_model(architecture, source)
    output = convert(source, converted).output
    assert_same_weights(source, converted)
    if architecture not in limits.NOT_IN_LOAD_MODEL:
        # In gpt-oss's own format all but the experts are float.
        floats = ["self_attn"] * (output.format_name == gpt_oss.NAME)
        chosen = Recipe.of(DEFAULT_SCHEME, floats, None, rotate=False).resolve(scan(original))
        assert mxfp4_layers(load_model(converted)).keys() == chosen.operations.keys()
    if architecture not in limits.NOT_RUN:
        assert_same_outputs(converted)
    # Planned as w4a8, since with no options gpt-oss has no dense layer in MXFP4.
    planned = convert(source, folder / "unwritten", scheme="w4a8", dry_run=True).output
    assert_takes_options(architecture, source, planned.operations)
    return output.skipped


def assert_same_weights(source, converted):
    """Decoded, each of vLLM's parameters must be what it loads, without us, from the source."""
    with layers.loaded(source) as model:
        expected, _ = layers.float_weights(model)
    empty = [name for name, weight in expected.items() if weight.ndim == 2 and not weight.any()]
    assert not empty, f"vLLM does not load these from the float model: {empty}"
    with layers.loaded(converted, "mxfp4_linear") as model:
        found, ours = layers.float_weights(model)
        assert ours, "no layer is ours"
        assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())
        wrong = [n for n in expected if not torch.equal(found[n].float(), expected[n].float())]
        assert not wrong, f"these differ from the float model's: {wrong}"
        for layer in ours.values():  # which refuses a layer that was not loaded whole
            layer.quant_method.process_weights_after_loading(layer)


def assert_same_outputs(converted):
    """Under w4a16 they must be close. As stored, a last bit can move an activation to the next FP8
    value or a token to another expert, so two right runs differ by what the rounding costs."""
    unrounded, found = _outputs(converted, "w4a16")
    assert unrounded.std(-1).min() > 0.5, "the outputs are too flat to show a fault"
    assert found < models.TOLERANCE["w4a16"], f"under w4a16 the outputs diverge by {found:.2g}"
    expected, found = _outputs(converted, None)
    limit = max(models.TOLERANCE["w4a8"], 3 * models.divergence(unrounded, expected))
    assert found < limit, f"the outputs diverge by {found:.2g}, which is more than {limit:.2g}"


def _outputs(converted, scheme):
    """Return `load_model`'s log-probabilities, and how far vLLM's diverge from them."""
    expected = models.next_logprobs(load_model(converted, dtype=torch.float32, scheme=scheme))
    options = {"dtype": "float32", "language_model_only": True, **layers.overrides(converted)}
    with stand_ins.isolated(), recurrences.installed():
        os.environ[SCHEME_VARIABLE] = scheme or ""
        with running(converted, **options) as engine:
            return expected, models.divergence(expected, engine.next_logprobs(models.PROMPTS))
