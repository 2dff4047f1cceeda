"""Build the environments in which third-party loaders and quantizers run: `environments.py [NAME...]`.

The tools contradict each other's requirements, so each has a virtual environment of its own. `pins/NAME.txt` lists
every package in it and is installed without resolving dependencies. That also lets gptqmodel and vLLM run on the
small CPU build of torch 2.13.0, though they ask for a later release.
"""

import argparse
import fcntl
import hashlib
import inspect
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = HERE.parent / ".cache" / "interop"
NAMES = ("gptqmodel", "auto-round", "llm-compressor", "auto-gptq", "vllm", "llama-cpp", "openvino", "exllamav2")

LLAMA_CPP_PYTHON = "0.3.38"
LLAMA_CPP_TOOLS = ("bench", "batched-bench", "quantize", "completion", "imatrix", "perplexity", "tokenize")
LLAMA_CPP_UNUSED = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_UI", "BUILD_MTMD", "OPENSSL")
VLLM = "0.36.0"
VLLM_KERNELS = HERE / "vllm_kernels.py"


def python(name: str) -> Path:
    """Return the interpreter of the environment `name`, building it first if need be."""
    if name not in NAMES:
        raise ValueError(f"unknown environment {name!r}; choose from {', '.join(NAMES)}")
    pins = HERE / "pins" / f"{name}.txt"

    def build(folder: Path) -> None:
        interpreter = _venv(folder)
        _pip(interpreter, "install", "--no-deps", "--no-compile", "--requirement", pins)
        if name == "vllm":
            _add_vllm_kernels(interpreter)

    recipe = [sys.version, pins.read_text(), VLLM_KERNELS.read_text() if name == "vllm" else ""]
    folder = _once(CACHE / name, recipe, build)
    if name == "llama-cpp":
        # The bindings are imported from the source package, so that they drive the same library as the tools.
        (site_packages,) = folder.glob("lib/python*/site-packages")
        (site_packages / "llama_cpp.pth").write_text(f"{llama_cpp().parents[1]}\n")
    return folder / "bin" / "python"


def llama_cpp() -> Path:
    """Return llama.cpp's source root, with its tools in `build/bin`, compiling them for this CPU if need be."""
    recipe = [LLAMA_CPP_PYTHON, *LLAMA_CPP_TOOLS, *LLAMA_CPP_UNUSED, inspect.getsource(_build_llama_cpp)]
    return _once(CACHE / "llama.cpp", recipe, _build_llama_cpp) / "vendor" / "llama.cpp"


def llama_cpp_avx2() -> Path:
    """Return a folder with llama.cpp's CPU library built for AVX2 alone. The tools take it from LD_LIBRARY_PATH."""
    source = llama_cpp()
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=OFF", "-DLLAMA_BUILD_COMMON=OFF", "-DLLAMA_BUILD_APP=OFF"]
    options += [f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")]

    def build(folder: Path) -> None:
        _run("cmake", "-S", source, "-B", folder, *options)
        _run("cmake", "--build", folder, "--parallel", str(os.cpu_count() or 1), "--target", "ggml-cpu")

    return _once(CACHE / "llama.cpp-avx2", [LLAMA_CPP_PYTHON, *options], build) / "bin"


def _once(folder: Path, recipe: list[str], build: Callable[[Path], None]) -> Path:
    """Fill `folder` with `build`, unless it holds a finished build of the same recipe."""
    # The path counts too: environments and CMake builds do not survive a move.
    digest = hashlib.sha256(repr([str(folder), *recipe]).encode()).hexdigest()
    stamp = folder / ".finished"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != digest:
            print(f"building {folder}", file=sys.stderr, flush=True)
            stamp.unlink(missing_ok=True)
            if folder.exists():
                shutil.rmtree(folder)
            build(folder)
            stamp.write_text(digest)
    return folder


def _build_llama_cpp(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        scratch = Path(name)
        _source_package(_venv(scratch / "venv"), "llama-cpp-python", LLAMA_CPP_PYTHON, scratch).rename(folder)
    source = folder / "vendor" / "llama.cpp"

    # GCC 12 drops the stores that fill AMX's tile configuration, and the first tile instruction is then illegal.
    amx = source / "ggml" / "src" / "ggml-cpu" / "amx" / "mmq.cpp"
    before, load, after = amx.read_text().partition("_tile_loadconfig(&tc);")
    if not load:
        raise RuntimeError(f"{amx} no longer loads the tile configuration where the barrier belongs")
    amx.write_text(f'{before}asm volatile("" : : "r"(&tc) : "memory");\n    {load}{after}')

    build = source / "build"
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{o}=OFF" for o in LLAMA_CPP_UNUSED)]
    targets = [f"llama-{tool}" for tool in LLAMA_CPP_TOOLS]
    _run("cmake", "-S", source, "-B", build, *options)
    _run("cmake", "--build", build, "--parallel", str(os.cpu_count() or 1), "--target", *targets)
    (folder / "llama_cpp" / "lib").symlink_to(build / "bin")  # where the Python bindings look for the library


def _add_vllm_kernels(interpreter: Path) -> None:
    """vLLM's wheel has CUDA kernels only; those for the CPU are in its source package."""
    # pip runs setup.py to check the download. These settings keep that from looking for a GPU or renaming the version.
    settings = {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": VLLM}
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        source = _source_package(interpreter, "vllm", VLLM, Path(scratch), "--no-build-isolation", env=settings)
        _run(interpreter, VLLM_KERNELS, source, interpreter.parents[1] / "lib" / "vllm_cpu_kernels.so")


def _source_package(
    interpreter: Path, package: str, version: str, scratch: Path, *options: str, env: dict[str, str] | None = None
) -> Path:
    """Download and unpack a source package in `scratch`, and return its root."""
    requirement = f"{package}=={version}"
    _pip(interpreter, "download", "--no-deps", "--no-binary", package, "-d", scratch, *options, requirement, env=env)
    (archive,) = scratch.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
    return scratch / archive.name.removesuffix(".tar.gz")


def _venv(folder: Path) -> Path:
    _run(sys.executable, "-m", "venv", folder)
    return folder / "bin" / "python"


def _pip(interpreter: Path, *arguments: str | Path, env: dict[str, str] | None = None) -> None:
    _run(interpreter, "-m", "pip", *arguments, env=env)


def _run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    """Run a build step, and show its output only if it fails."""
    done = subprocess.run(
        command, env={**os.environ, **(env or {})}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    if done.returncode:
        sys.stderr.write(done.stdout.decode(errors="replace"))
    done.check_returncode()


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the third-party environments and print their interpreters.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    names = parser.parse_args().names or NAMES
    if unknown := sorted(set(names) - set(NAMES)):
        parser.error(f"unknown environment {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    for name in names:
        print(python(name), flush=True)


if __name__ == "__main__":
    main()
