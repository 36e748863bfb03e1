"""The list of peers. A peer is a module here with `load(workload, ...) -> Arm`."""

import contextlib
import importlib
import importlib.metadata
from dataclasses import dataclass

from ..workload import Workload
from .arm import Arm


@dataclass(frozen=True)
class Peer:
    module: str
    label: str
    packages: list[str]
    devices: tuple[str, ...] = ("cuda",)
    formats: tuple[str, ...] = ("affine4", "mxfp4")
    """Those of switchglu's that it stands beside."""
    arguments: tuple[object, ...] = ()

    def suits(self, workload: Workload) -> bool:
        mode = workload.shape.mode
        format = f"{mode}{workload.bits}" if mode == "affine" else mode
        format = "fp8" if workload.scheme == "fp8" else format
        takes_x = self.devices == ("cpu",) or workload.dtype == "bfloat16"
        return workload.device in self.devices and format in self.formats and takes_x

    def load(self, workload: Workload) -> Arm:
        if missing := sorted(set(self.packages) - set(versions(self.packages))):
            raise ModuleNotFoundError(f"not installed: {', '.join(missing)}")
        if not self.suits(workload):
            raise RuntimeError("it is not for this device, format or type")
        module = importlib.import_module(f"{__name__}.{self.module}")
        arm: Arm = module.load(workload, *self.arguments)
        return arm


def _ggml(type_name: str, format: str, repacks: bool) -> Peer:
    label = f"ggml {type_name.upper()}{', repacked' if repacks else ''}"
    return Peer("ggml", label, ["llama-cpp-python"], ("cpu",), (format,), (type_name, repacks))


PEERS = {
    "humming": Peer(
        "humming", "Humming", ["humming-kernels", "sglang"], formats=("affine4", "mxfp4", "fp8")
    ),
    "marlin": Peer("marlin", "Marlin MoE", ["sglang"]),
    "triton_kernels": Peer("triton_kernels", "triton_kernels", ["vllm", "triton"]),
    # These load after triton_kernels, since vLLM would otherwise import that package first.
    "vllm_triton": Peer("vllm_triton", "vLLM Triton", ["vllm", "triton"], formats=("fp8",)),
    "deep_gemm": Peer("deep_gemm", "DeepGEMM", ["vllm", "sglang"], formats=("fp8",)),
    "grouped_mm": Peer("grouped_mm", "transformers grouped_mm", ["transformers"], ("cpu", "cuda")),
    "mlx": Peer("mlx", "MLX gather_qmm", ["mlx", "mlx-lm"]),
    "q4_0": _ggml("q4_0", "affine4", repacks=True),
    "q4_k": _ggml("q4_K", "affine4", repacks=True),
    "q4_k_plain": _ggml("q4_K", "affine4", repacks=False),
    "mxfp4": _ggml("mxfp4", "mxfp4", repacks=True),
    "q8_0": _ggml("q8_0", "affine8", repacks=False),
}


def versions(packages: list[str]) -> dict[str, str]:
    """Of those that are installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
