"""The list of peers. A peer is a module here with `load(workload) -> Arm`."""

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
    needs_gpu: bool = True

    def load(self, workload: Workload) -> Arm:
        if missing := sorted(set(self.packages) - set(versions(self.packages))):
            raise ModuleNotFoundError(f"not installed: {', '.join(missing)}")
        if self.needs_gpu and workload.device != "cuda":
            raise RuntimeError("it runs only on a GPU")
        arm: Arm = importlib.import_module(f"{__name__}.{self.module}").load(workload)
        return arm


PEERS = {
    peer.module: peer
    for peer in [
        Peer("humming", "Humming", ["humming-kernels", "sglang"]),
        Peer("marlin", "Marlin MoE", ["sglang"]),
        Peer("triton_kernels", "triton_kernels", ["vllm", "triton"]),
        Peer("grouped_mm", "transformers grouped_mm", ["transformers"], needs_gpu=False),
    ]
}


def versions(packages: list[str]) -> dict[str, str]:
    """Of those that are installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
