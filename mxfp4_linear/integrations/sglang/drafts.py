"""A quantized output head beside speculative decoding, where drafts borrow the head's weight."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_spec

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.sglang import hooks

SHARING_STEP = "sglang.srt.speculative.pp_draft_embedding.resolve_draft_embed_and_head"


def guard_head() -> None:
    hooks.wrap(SHARING_STEP, _refuse_codes)


def _refuse_codes(resolve: Callable[..., Any], *, draft_model: Any, **kwargs: Any) -> Any:
    embedding, head = resolve(draft_model=draft_model, **kwargs)
    has_own = get_spec().speculative_algorithm == "EAGLE3"  # unless it says otherwise
    borrows = getattr(draft_model, "load_lm_head_from_target", False) or not has_own
    takes_layer = hasattr(draft_model, "set_lm_head_from_target")
    if head is not None and head.element_size() == 1 and borrows and not takes_layer:
        raise MXFP4Error(
            f"the draft {type(draft_model).__name__} needs the model's lm_head in float, and this "
            "one is quantized; convert without --scheme-for lm_head, or serve without the draft"
        )
    return embedding, head
