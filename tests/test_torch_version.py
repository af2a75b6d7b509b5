import subprocess
import sys

import pytest
import torch

import mxfp4_linear
from mxfp4_linear.errors import check_torch


@pytest.mark.parametrize("version", ["2.11.0a0+git1a2b3c", "2.13.0+rocm7.2", "3.0.0.dev20270101"])
def test_prereleases_and_later_versions_pass(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    check_torch()


def test_a_public_name_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+rocm6.4")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or newer, and this is 2\.9\.1"):
        mxfp4_linear.__getattr__("load_model")


def test_so_does_a_module_that_is_imported_directly():
    old_torch = "import torch; torch.__version__ = '2.4.1'"
    command = [sys.executable, "-c", f"{old_torch}; import mxfp4_linear.weights"]
    assert "needs torch 2.11" in subprocess.run(command, capture_output=True, text=True).stderr
