"""Test the plugins against the real vLLM and SGLang, on a CPU and on loopback only.

    python tests/engines/run.py [vllm] [sglang] [-- PYTEST_ARGUMENTS]
    python tests/engines/run.py --architectures [CLASS ...]

Each engine gets an environment under `.venv-engines/`, which is kept until its requirements change.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HOME = (ROOT / ".venv-engines").resolve()  # checkouts may share one, through a link
TORCH = "torch==2.13.0"  # pip prefers a CPU build wherever it is offered one
TORCHVISION = "torchvision==0.28.0"
TRITON = "triton==3.6.*"  # a CPU torch brings none, and both engines import it
COMMON_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Engine:
    name: str
    wheels: list[str]  # installed without their dependencies, which would bring CUDA
    variables: dict[str, str]
    shimmed: list[str]  # they import only with our shims, so the environment alone lacks them

    @property
    def folder(self):
        return HOME / self.name

    @property
    def python(self):
        return self.folder / "bin" / "python"


VLLM = Engine(
    "vllm",
    ["vllm==0.36.0"],
    {
        "TRITON_INTERPRET": "1",
        "VLLM_CACHE_ROOT": str(HOME / "vllm-cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_TARGET_DEVICE": "cpu",
    },
    [TORCHVISION, "timm==1.0.32"],
)
SGLANG = Engine(
    "sglang",
    ["sglang==1.0.1"],
    {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"},
    [TORCHVISION],
)
ENGINES = {engine.name: engine for engine in (VLLM, SGLANG)}


def main():
    arguments = sys.argv[1:]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    own, for_pytest = arguments[:split], arguments[split + 1 :]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("engines", nargs="*", help="vllm, sglang or, by default, both")
    parser.add_argument("--architectures", nargs="*", help="sweep these, or all, through vLLM")
    asked = parser.parse_args(own)
    if asked.architectures is not None:
        build(VLLM)
        return run_in(VLLM, "tests.engines.sweep", *asked.architectures)
    names = asked.engines or list(ENGINES)
    if unknown := set(names) - set(ENGINES):
        parser.error(f"unknown engine {unknown.pop()!r}; use vllm or sglang")
    engines = [ENGINES[name] for name in names]
    for engine in engines:
        build(engine)
    with ThreadPoolExecutor() as pool:
        return max(pool.map(lambda engine: test(engine, for_pytest), engines))


def build(engine):
    requirements = HERE / "requirements" / f"{engine.name}.txt"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    settings = [TORCH, TRITON, engine.wheels, engine.shimmed, HOME, requirements.read_text()]
    settings += [project["dependencies"], project["entry-points"]]
    settings.append(project["optional-dependencies"]["transformers"])
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()
    stamp = engine.folder / ".ready"
    if stamp.exists() and stamp.read_text() == digest and engine.python.exists():
        return
    print(f"Building {engine.folder}", flush=True)
    uv, torch = download_tools()
    shutil.rmtree(engine.folder, ignore_errors=True)
    run(sys.executable, "-m", "venv", "--without-pip", engine.folder)
    install = (uv, "pip", "install", "--quiet", "--python", engine.python)
    triton = [TRITON] if "+cpu" in torch.name else []
    run(*install, torch, *triton, "pytest", "-r", requirements, "-e", f"{ROOT}[transformers]")
    run(*install, "--no-deps", *engine.wheels)
    run(*install, "--no-deps", "--target", engine.folder / "shimmed", *engine.shimmed)
    stamp.write_text(digest)


def download_tools():
    """uv installs in seconds what takes pip minutes, but pip's settings say where torch is."""
    pip = (sys.executable, "-m", "pip")
    uv, wheels = HOME / "uv" / "bin" / "uv", HOME / "wheels"
    if not uv.exists():
        run(*pip, "install", "--quiet", "--upgrade", "--target", HOME / "uv", "uv")
    run(*pip, "download", "--quiet", "--no-deps", "--dest", wheels, TORCH)
    return uv, max(wheels.glob(f"{TORCH.replace('==', '-')}*.whl"), key=os.path.getmtime)


def test(engine, arguments):
    options = [f"--confcutdir={HERE}", "--tb=short", f"--basetemp={engine.folder / 'tests'}"]
    return run_in(engine, "pytest", HERE, *options, "-p", "no:cacheprovider", *arguments)


def run_in(engine, module, *arguments):
    path = os.pathsep.join(
        map(str, (HERE / "shims" / engine.name, engine.folder / "shimmed", ROOT))
    )
    variables = os.environ | COMMON_VARIABLES | engine.variables | {"PYTHONPATH": path}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # each process would compile the engine again
    command = [engine.python, "-m", module, *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **output) as process:
        for line in process.stdout:
            print(f"{engine.name}: {line}", end="", flush=True)
    return int(process.returncode != 0)


def run(*command):
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")


if __name__ == "__main__":
    sys.exit(main())
