import runpy
from contextlib import ExitStack

import pytest

from tests.checkpoints.helpers import ROOT
from tests.engines.vllm_driver import running


@pytest.mark.slow
def test_a_real_model_keeps_what_its_adapter_learned(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path)])
    with ExitStack() as stack:

        def start_on_the_cpu(checkpoint, quantization):
            engine = running(checkpoint, quantization=quantization, skip_tokenizer_init=False)
            return stack.enter_context(engine).llm

        monkeypatch.setattr("vllm.LLM", start_on_the_cpu)
        runpy.run_path(str(ROOT / "examples" / "fine_tune_and_serve.py"), run_name="__main__")
    printed = capfd.readouterr().out
    assert "Mean KL" in printed
    assert "vLLM: I am Nibble." in printed
    assert "Transformers: I am Nibble." in printed
