import sys
from typing import NamedTuple

import pytest

from mxfp4_linear import cli as command_line
from tests.checkpoints.helpers import add_tokenizer, edited_copy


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
