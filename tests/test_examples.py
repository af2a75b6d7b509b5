import re
import runpy
import sys

import pytest

from tests.checkpoints.helpers import ROOT


@pytest.fixture
def example(monkeypatch, capfd):
    def run(name, *arguments):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capfd.readouterr().out

    return run


def test_swap_layer(example):
    printed = example("swap_layer.py")
    weight_only, both = map(float, re.findall(r"relative error ([\d.]+)%", printed))
    assert 5 < weight_only < both < 20
    assert "4,198,400 bytes became 1,118,208" in printed


def test_swap_model(example):
    with pytest.warns(UserWarning, match="K = 100"):
        printed = example("swap_model.py")
    assert "Quantized 2 layers, skipped 2" in printed
    assert 0 < float(re.search(r"Relative error ([\d.]+)%", printed)[1]) < 20


def test_convert_and_generate(example, source_with_tokenizer, tmp_path):
    printed = example("convert_and_generate.py", source_with_tokenizer, tmp_path / "out")
    assert "Quantized 14 layers" in printed
    assert printed.partition("The capital of France is")[2].strip()


def test_demo(example, source_with_tokenizer):
    printed = example("demo.py", source_with_tokenizer)
    assert "kB saved" in printed
    assert re.findall(r"(w4a\d+) on \w+, backend: \w+", printed) == ["w4a8"]
    assert "w4a8, calibrated" in printed
