"""Where we reach into SGLang's models: its registry of hooks, and a layer's place in its model."""

import functools
import pkgutil
import weakref
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch.nn.modules.module import register_module_module_registration_hook

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.serving import METHOD_NAME


@functools.cache
def wrap(target: str, hook: Callable[..., Any]) -> None:
    """Have `target(...)` call `hook(original, ...)`. SGLang would only log a hook that fails."""
    try:
        original = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise MXFP4Error(
            f"{METHOD_NAME} cannot work with this SGLang, which lacks {target}"
        ) from error
    HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    if pkgutil.resolve_name(target) is original:
        raise MXFP4Error(f"{METHOD_NAME} cannot hook {target}; disable the plugin that has done so")


class KnowsParent:
    """A method that learns which module holds its layer. SGLang tells it only the layer's name."""

    parent: Callable[[], Any] = staticmethod(lambda: None)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        _watch_registrations()


@functools.cache
def _watch_registrations() -> None:
    def note_parent(parent: Any, _name: str, layer: Any) -> None:
        method = getattr(layer, "__dict__", {}).get("quant_method")
        if isinstance(method, KnowsParent) and method.parent() is None:
            method.parent = weakref.ref(parent)

    register_module_module_registration_hook(note_parent)
