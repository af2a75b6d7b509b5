"""The vLLM plugin: `vllm serve MODEL --quantization mxfp4_linear`."""

from mxfp4_linear.integrations.serving import Engine

VLLM = Engine("vLLM", "vllm", min_version="0.35.0")


def register() -> None:
    """The entry point. It adds the method's name; the rest loads when that name is used."""
    import mxfp4_linear.integrations.vllm.method  # noqa: F401
