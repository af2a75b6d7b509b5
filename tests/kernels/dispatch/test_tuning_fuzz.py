"""Whatever a tuning file holds, the outcome is a plan that its backend accepts, or a message."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.dispatch import tuning
from mxfp4_linear.kernels.dispatch.choose import accepted_plan, backend_module
from mxfp4_linear.kernels.dispatch.tuning import Choice
from mxfp4_linear.kernels.hardware import H100, MI355X
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import W4A4, Operation

RELEASED = (Path(__file__).parents[2] / "data/tuning/first-gfx950-256.json").read_bytes()
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "hip", "\x1b", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("n"), inner, max_size=1),
    max_leaves=3,
)
fuzz = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


def read_or_refuse(path, content):
    """A file that is read also survives being written again."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    try:
        table = tuning.read(MI355X)
    except MXFP4Error as error:
        assert str(error).isprintable()
        return
    tuning.update(MI355X, {})
    assert tuning.read(MI355X) == table


@fuzz
@given(st.integers(0, len(RELEASED)), st.integers(0, 20), st.binary(max_size=4))
def test_any_bytes_in_a_file(tuning_file, start, cut, patch):
    read_or_refuse(tuning_file, RELEASED[:start] + patch + RELEASED[start + cut :])


@fuzz
@given(st.data(), JSON_VALUES)
def test_any_value_in_a_file(tuning_file, data, value):
    content = json.loads(RELEASED)
    entry = content["plans"][0]
    target = data.draw(st.sampled_from([content, content["device"], entry, entry["plan"]]))
    target[data.draw(st.sampled_from([*target, "variant"]))] = value
    read_or_refuse(tuning_file, json.dumps(content).encode())


@pytest.mark.parametrize(
    ("backend", "architecture", "tokens"),
    [
        *(("hip", MI355X, 16), ("aiter", MI355X, 512), ("triton", MI355X, 16)),
        *(("triton", H100, 512), ("cuda", H100, 4), ("cuda", H100, 64), ("cuda", H100, 2048)),
    ],
)
def test_a_nonsense_value_in_any_field_of_a_plan_is_refused(backend, architecture, tokens):
    problem = Problem(architecture, Operation(W4A4), tokens, 4096, 4096)
    plans = {type(plan): plan for plan in backend_module(backend).candidates(problem)}
    for plan in plans.values():
        assert accepted_plan(problem, Choice.of(plan)) == plan
        for field, right in asdict(plan).items():

            def with_value(value, plan=plan, field=field):
                return accepted_plan(
                    problem, Choice(backend, plan.kernel, asdict(plan) | {field: value})
                )

            for value in (-1, 100_003, 10**30, 1.0, "other", 1 if type(right) is bool else True):
                assert with_value(value) is None, (plan, field, value)
            for value in (0, 1, 3, 7, 48):  # some of these are valid, but none may crash the check
                with_value(value)
