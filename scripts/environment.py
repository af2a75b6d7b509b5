"""Build `.venv` for the Makefile's targets. Needs only the standard library.

    python3 scripts/environment.py demo|test|lint|older-clang|tools

A torch that the calling Python already has is used as it is, with its Triton.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Other quantizers' packages change how Transformers loads their formats, so they live apart.
VENV = ROOT / (".venv-tools" if sys.argv[1:] == ["tools"] else ".venv")
PYTHON = VENV / "bin" / "python"
EXTRAS = {"demo": "transformers", "test": "test", "lint": "test,lint", "tools": "test,tools"}
OLDEST_PYTHON = (3, 11)
OLDEST_TORCH = (2, 11)
OLDEST_TRITON = "triton==3.6.*"
LATER_TRITONS = {
    "triton-3.7": "triton==3.7.*",
    "triton-3.8": "triton==3.8.*",
    "triton-newest": "triton",
}
NVRTC = "nvidia-cuda-nvrtc==13.0.*"
LLVM_PACKAGES = {"clang-22": "clang-22", "ld.lld-22": "lld-22", "llvm-objdump-22": "llvm-22"}
HIPRTC_HEADER = Path("/usr/include/hip/hiprtc.h")


def main(purpose: str) -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("mxfp4_linear needs Python 3.11 or newer: run `make PYTHON=python3.11 ...`")
    if purpose == "test":
        install_system_packages()
    stamp = VENV / f".ready-{purpose}"
    settings = (ROOT / "pyproject.toml").read_bytes() + Path(__file__).read_bytes() + bytes(ROOT)
    digest = hashlib.sha256(settings).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    if not has_package("torch"):
        provide_torch()
    pip("install", "--quiet", "--editable", f"{ROOT}[{EXTRAS[purpose]}]")
    if purpose == "test":
        install_compilers()
    stamp.write_text(digest)


def provide_torch() -> None:
    try:
        installed = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        pip("install", "--quiet", "torch" if has_nvidia_gpu() else cpu_torch(PYTHON))
        return
    if release(installed.version) < OLDEST_TORCH:
        sys.exit(f"{sys.executable} has torch {installed.version}; upgrade it to 2.11 or newer")
    # Unlike --system-site-packages, this also works when that torch is in another environment.
    print(f"Using the installed torch {installed.version}")
    site = output(PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    Path(site, "installed-torch.pth").write_text(f"{installed.locate_file('')}\n")


def cpu_torch(python: Path) -> str:
    """Return the requirement for the newest CPU-only torch that this Python's pip can find."""
    if Path("/dev/kfd").exists():
        sys.exit(
            "This machine has an AMD GPU. Install a ROCm build of torch first, then try again."
        )
    builds = re.findall(r"[\d.]+\+cpu", output(python, "-m", "pip", "index", "versions", "torch"))
    if builds and release(newest := max(builds, key=release)) >= OLDEST_TORCH:
        return f"torch=={newest}"
    print("pip lists no CPU-only torch, so it takes the default build, which may be several GB.")
    print("To avoid that, install a CPU build of torch first.")
    return "torch"


def install_compilers() -> None:
    """The tests compile every GPU kernel, with or without a GPU."""
    if not has_package("triton"):
        pip("install", "--quiet", OLDEST_TRITON)
    for folder, requirement in LATER_TRITONS.items():
        target = str(VENV / folder)
        pip("install", "--quiet", "--upgrade", "--no-deps", "--target", target, requirement)
    if not has_package("nvidia.cuda_nvrtc") and not has_package("nvidia.cu13"):
        pip("install", "--quiet", NVRTC)


def install_system_packages() -> None:
    """The gfx950 emulator needs LLVM, and the stand-in for HIP's runtime needs HIP's headers."""
    packages = [package for tool, package in LLVM_PACKAGES.items() if not shutil.which(tool)]
    if not HIPRTC_HEADER.exists():
        packages.append("libamdhip64-dev")
    if not packages:
        return
    install = ["apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages]
    if os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "-qq"], check=False)
        if subprocess.run(install, check=False).returncode == 0:
            return
    sys.exit(
        f"The tests need LLVM 22 ({', '.join(LLVM_PACKAGES)}) and HIP's headers. On Debian:\n"
        f"    sudo apt-get update && sudo apt-get install {' '.join(packages)}"
    )


def install_older_clang() -> None:
    """The slow tests also compile the HIP kernels with clang 20, which Debian 12 lacks."""
    folder = VENV / "clang-20"
    if shutil.which("clang-20") or shutil.which("clang-21") or (folder / "bin/clang-20").exists():
        return
    create = ["micromamba", "create", "-q", "-y", "-p", str(folder), "-c", "conda-forge"]
    if not shutil.which("micromamba") or subprocess.run([*create, "clang=20", "lld=20"]).returncode:
        sys.exit("The slow tests need clang-20 and lld-20 on PATH, or micromamba to install them.")


def has_nvidia_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and "GPU" in output("nvidia-smi", "--list-gpus")


def has_package(name: str) -> bool:
    probe = f"import importlib.util; print(bool(importlib.util.find_spec({name!r})))"
    return output(PYTHON, "-c", probe).strip() == "True"


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def pip(*arguments: str) -> None:
    print("pip", *arguments, flush=True)
    if subprocess.run([PYTHON, "-m", "pip", *arguments], check=False).returncode:
        sys.exit("pip failed; see its message above")


if __name__ == "__main__":
    if sys.argv[1:] == ["older-clang"]:
        install_older_clang()
    elif len(sys.argv) == 2 and sys.argv[1] in EXTRAS:
        main(sys.argv[1])
    else:
        sys.exit(__doc__)
