"""The engine's own command line, in processes that find the plugin only by its entry point."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from mxfp4_linear import load_model
from mxfp4_linear.convert import convert
from tests.engines import models

FLAG = ("--quantization", "mxfp4_linear")
STARTUP_SECONDS = 600
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXTS = [
    "The capital of France is",
    "One, two,",
    "def main(",
    "Once upon a",
    "Water boils at",
    "She said",
    "In 1969",
]


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def request(self, path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            json.dumps(body).encode() if body else None,
            {"Content-Type": "application/json"},
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=300) as response:
            return json.load(response)

    def wait_until_ready(self):
        deadline = time.monotonic() + STARTUP_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return self.request("/v1/models")["data"][0]["id"]
            time.sleep(1)
        pytest.fail(f"the server did not start:\n{self.log.read_text()[-6000:]}")

    def listening_addresses(self):
        root = psutil.Process(self.process.pid)
        return {
            connection.laddr.ip.removeprefix("::ffff:")
            for process in [root, *root.children(recursive=True)]
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }


@contextmanager
def serving(driver, checkpoint, folder, *options):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*driver.server_command(checkpoint, port), *options],
            env=os.environ | driver.server_environment(folder),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        server = Server(process, port, log)
        server.model = server.wait_until_ready()
        assert all(ip_address(address).is_loopback for address in server.listening_addresses())
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def chat(server):
    body = {"model": server.model, "messages": QUESTION, "temperature": 0, "max_tokens": 8}
    return server.request("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def test_a_float_model_answers_under_the_default_scheme(driver, smollm, tmp_path):
    with serving(driver, smollm.source, tmp_path, *FLAG) as server:
        reply = chat(server)
    lines = [line for line in server.log.read_text().splitlines() if "mxfp4_linear: " in line]
    assert len(lines) == 1
    assert lines[0].endswith("scheme w4a8, backend cpu, on cpu")
    assert "Paris" in reply


@pytest.mark.slow
def test_granite_answers_on_our_experts(driver, tmp_path):
    convert(GRANITE, tmp_path / "granite", scheme="w4a16")
    with serving(driver, tmp_path / "granite", tmp_path, *FLAG) as server:
        assert "Paris" in chat(server)
    assert "mxfp4_linear: experts in scheme w4a16" in server.log.read_text()


def test_w4a4_log_probabilities_are_close_to_those_of_load_model(driver, smollm):
    """In float32, where both sides nearly always round an activation to the same 4 bits. Thirty
    blocks amplify a single different rounding, so a position after one is no longer close."""
    checkpoint = smollm.converted(scheme="w4a4")
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompts = [tokenizer.encode(text) for text in TEXTS]
    reference = load_model(checkpoint, dtype=torch.float32)
    with driver.running(checkpoint, dtype="float32") as engine:
        found = torch.cat([engine.next_logprobs([prompt]) for prompt in prompts])
    gaps = (models.next_logprobs(reference, prompts) - found).abs().amax(dim=1)
    assert gaps.median() < 1e-3, gaps


def test_a_model_converted_to_w4a8_is_served_on_our_kernels(driver, smollm, logged):
    """Some last bit always moves an activation to the next FP8 value, and later layers then round
    independently. So two right runs differ by about twice what the rounding itself costs."""
    checkpoint = smollm.converted(scheme="w4a8")
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompts = [tokenizer.encode(text) for text in TEXTS[:3]]
    reference = load_model(checkpoint, dtype=torch.float32)
    with driver.running(checkpoint, dtype="float32") as engine:
        models.assert_same_layers(engine, reference)
        found = engine.next_logprobs(prompts)
    assert models.kernel_lines(logged) == ["mxfp4_linear: scheme w4a8, backend cpu, on cpu"]
    expected = models.next_logprobs(reference, prompts)
    unrounded = load_model(checkpoint, dtype=torch.float32, scheme="w4a16")
    cost = models.divergence(models.next_logprobs(unrounded, prompts), expected)
    assert models.divergence(expected, found) < 3 * cost


@pytest.mark.parametrize("kind", ["rotated", "float"])
def test_two_ranks_agree_with_one(driver, llama, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a16")
    checkpoint = llama.source if kind == "float" else llama.converted(scheme="w4a16", rotate=True)
    with driver.running(checkpoint) as engine:
        one_rank = engine.next_logprobs(models.PROMPTS)
    options = ("--tensor-parallel-size", "2", "--skip-tokenizer-init", *FLAG * (kind == "float"))
    with serving(driver, checkpoint, tmp_path, *options) as server:
        two_ranks = [driver.ask_logprobs(server, prompt, 128) for prompt in models.PROMPTS]
    assert models.divergence(one_rank, torch.tensor(two_ranks)) < models.TOLERANCE["w4a16"]
