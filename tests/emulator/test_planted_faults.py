"""A kernel that is right passes, and each fault planted in it makes it fail, whatever the seed."""

import functools
import re
from pathlib import Path

import pytest
import torch

from mxfp4_linear import quantize
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle
from tests.emulator import (
    CodeObject,
    Fault,
    MissingWait,
    OutOfBounds,
    StaleRead,
    Unsupported,
    compile_hip,
    emulate,
)

SOURCE = Path(__file__).with_name("specimen.hip").read_text()
TOKENS, N, SPLITS = 11, 32, 5
WRONG_RESULT = (AssertionError, "outputs are wrong")

pytestmark = pytest.mark.parametrize("seed", range(4))


@functools.cache
def build(source):
    return CodeObject(compile_hip(source))


def check(seed, source=SOURCE, edit=None):
    x, (packed, scales) = (
        oracle.random_input(TOKENS, 256 * SPLITS),
        oracle.random_weight(N, 256 * SPLITS),
    )
    weight = PackedWeight.from_plain(packed, scales)
    with emulate(seed=seed, edit=edit) as device:
        y, partials = torch.empty(TOKENS, N, dtype=x.dtype), torch.empty(SPLITS, 128, 4)
        arrivals = torch.zeros(1, dtype=torch.int32)
        tensors = [*quantize(x), weight.codes, weight.scales, y, partials, arrivals]
        device.launch(build(source), [SPLITS], 128, [*tensors, TOKENS, SPLITS])
    oracle.assert_matches(y, x, packed, scales)


def replacing(pattern, replacement="s_nop 0"):
    return lambda text: re.sub(pattern, replacement, text)


def dropping_the_first(dropped, after):
    latest = {}

    def edit(text):
        if text.startswith(after):
            latest["is armed"] = True
        return "s_nop 0" if text.startswith(dropped) and latest.pop("is armed", False) else text

    return edit


def test_the_specimen_is_right(seed):
    check(seed)


IN_MACHINE_CODE = {
    "no wait for loads": (replacing(r"vmcnt\(\d+\)", "vmcnt(63)"), MissingWait, "vector register"),
    "a wait that is one short": (replacing(r"vmcnt\(1\)", "vmcnt(2)"), MissingWait, "vector"),
    "a count for scalar loads": (replacing(r"lgkmcnt\(0\)", "lgkmcnt(1)"), MissingWait, "scalar"),
    "no wait for LDS writes": (dropping_the_first("s_waitcnt", "ds_write_b128"), *WRONG_RESULT),
    "no barrier after LDS writes": (
        dropping_the_first("s_barrier", "ds_write_b128"),
        *WRONG_RESULT,
    ),
    "no release fence": (replacing("buffer_wbl2.*"), StaleRead, "no release fence"),
    "a release to the workgroup only": (replacing("wbl2 sc1", "wbl2 sc0"), StaleRead, "no release"),
    "no wait for the release": (
        dropping_the_first("s_waitcnt", "buffer_wbl2"),
        StaleRead,
        "release",
    ),
    "no acquire fence": (replacing("buffer_inv.*"), StaleRead, "no acquire fence"),
    "a wrong scale byte": (replacing(r" op_sel:\[1,0,0\]", ""), *WRONG_RESULT),
    "an unknown instruction": (replacing("s_barrier", "s_wakeup"), Unsupported, "unknown"),
    "an unknown modifier": (replacing("s_barrier", "s_barrier clamp"), Unsupported, "clamp"),
}
IN_SOURCE = {
    "no mask on loads": ("if (token < tokens) {", "{", OutOfBounds, "the argument at byte"),
    "no mask on stores": (" && token < tokens", "", OutOfBounds, "the argument at byte 32"),
    "an offset past LDS": ("[wave][1][lane]", "[wave][1][lane + 99]", OutOfBounds, "of LDS"),
    "a split that is never written": ("partials[split *", "partials[0 *", *WRONG_RESULT),
    "a return before a barrier": (
        "  if (thread == 0) {",
        "if (wave) return; if (!lane) {",
        Fault,
        "barrier",
    ),
}


@pytest.mark.parametrize("fault", IN_MACHINE_CODE)
def test_a_fault_in_the_machine_code_fails(seed, fault):
    edit, error, message = IN_MACHINE_CODE[fault]
    with pytest.raises(error, match=message):
        check(seed, edit=edit)


@pytest.mark.parametrize("fault", IN_SOURCE)
def test_a_fault_in_the_source_fails(seed, fault):
    right, wrong, error, message = IN_SOURCE[fault]
    with pytest.raises(error, match=message):
        check(seed, SOURCE.replace(right, wrong))
