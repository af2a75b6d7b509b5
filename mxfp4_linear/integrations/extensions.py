"""Prepares Transformers, PEFT and diffusers for MXFP4 layers, without importing them."""

import functools
from typing import Any

from wrapt import register_post_import_hook as when_imported

from mxfp4_linear.integrations import peft, pretrained

_DIFFUSERS_MODELS = "diffusers.models.modeling_utils"


@functools.cache
def register_readers() -> None:
    """Through the libraries' own registries, so that `from_pretrained` reads our checkpoints."""
    when_imported(_register_with_diffusers, _DIFFUSERS_MODELS)


@functools.cache
def extend_libraries() -> None:
    """Wrap the functions for which they have no hook."""
    register_readers()
    when_imported(pretrained.extend_transformers, "transformers.modeling_utils")
    when_imported(pretrained.extend_trainer, "transformers.trainer")
    when_imported(pretrained.extend_diffusers, _DIFFUSERS_MODELS)
    when_imported(peft.extend, "peft")


def _register_with_diffusers(_: Any) -> None:
    from mxfp4_linear.integrations import diffusers

    diffusers.register()
