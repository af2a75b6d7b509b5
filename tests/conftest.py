import json
import os
import sys
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from mxfp4_linear import cli as command_line
from tests.checkpoints.helpers import add_tokenizer, edited_copy

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Tests must neither depend on a timing nor add to the developer's tuning file.
os.environ["MXFP4_LINEAR_AUTOTUNE"] = "off"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def poisoned_memory():
    """Make `torch.empty` return NaN and 0xFF, so that anything a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


class Outcome(NamedTuple):
    status: object  # 0, another number, or the error message that the process exits with
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `mxfp4-linear` in this process. A traceback would fail the test as an exception."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mxfp4-linear", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            command_line.main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def source_with_tokenizer(tmp_path_factory):
    return add_tokenizer(edited_copy("source-bf16", tmp_path_factory.mktemp("source") / "llama"))


@pytest.fixture
def ids_file(request, tmp_path):
    rows = getattr(request, "param", 4)
    ids = torch.randint(3, 100, (rows, 128), generator=torch.Generator().manual_seed(1)).tolist()
    path = tmp_path / "ids.jsonl"
    path.write_text("\n".join(json.dumps({"input_ids": row}) for row in ids))
    return path
