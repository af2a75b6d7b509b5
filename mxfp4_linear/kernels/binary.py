"""A compiled kernel, as backends hand it to `mxfp4-linear compile`."""

from typing import NamedTuple


class Binary(NamedTuple):
    name: str
    image: bytes  # on AMD, the `.hsaco`
    threads: int
    workgroups: int  # at the problem's token count
    dynamic_lds: int = 0
