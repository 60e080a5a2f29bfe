"""The real vLLM server on a CPU, from a cached environment of its own. The first use installs 2 GB."""

import functools
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

from filelock import FileLock

VERSION = "0.35.0"
TORCH = "torch==2.13.0"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rlvr-lightning", f"vllm-{VERSION}")
FOR_GPUS = re.compile(r"torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming")
ENTRY_POINTS = """\
[vllm.platform_plugins]
on_cpu = vllm_on_cpu:platform
[vllm.general_plugins]
on_cpu = vllm_on_cpu:operations
"""
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker then shares the engine's process
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
FLAGS = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", "200M", "--block-size", "32"]
FLAGS += ["--compilation-config", '{"custom_ops": ["none"]}']


@functools.cache
def program():
    """The path of `vllm`."""
    CACHE.parent.mkdir(parents=True, exist_ok=True)
    packages = CACHE / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    plugin = packages / "vllm_on_cpu-1.dist-info"
    with FileLock(f"{CACHE}.lock"):
        if not plugin.is_dir():
            _install(packages)
            plugin.mkdir()
        (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm_on_cpu\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text(ENTRY_POINTS)
        shutil.copy(Path(__file__).with_name("vllm_on_cpu.py"), packages)
    return str(CACHE / "bin" / "vllm")


def _install(packages):
    subprocess.run([sys.executable, "-m", "venv", CACHE], check=True)
    pip = [CACHE / "bin" / "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--no-deps", f"vllm=={VERSION}"], check=True)
    needs = Distribution.at(packages / f"vllm-{VERSION}.dist-info").requires
    needs = [each for each in needs if "extra ==" not in each and not FOR_GPUS.match(each)]
    alone = [each for each in needs if each.startswith("xgrammar")]  # it would bring Triton
    subprocess.run([*pip, "--no-deps", *alone], check=True)
    subprocess.run([*pip, "--no-warn-conflicts", TORCH, *(each for each in needs if each not in alone)], check=True)


if __name__ == "__main__":
    print(program())
