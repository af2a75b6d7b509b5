"""Builds a Transformers model from a checkpoint, with some layers filled by us."""

import importlib.util

from mxfp4_linear.errors import MXFP4Error


class MissingTransformersError(MXFP4Error, ImportError):
    pass


if importlib.util.find_spec("transformers") is None:
    raise MissingTransformersError(
        "this needs Transformers: pip install 'transformers>=5.17' accelerate"
    )
