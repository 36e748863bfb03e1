"""What runs inside vLLM's worker: the loader of seeded weights, and the probes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from . import weights

_loading: dict[str, float] = {}


class SeededLoader(DummyModelLoader):  # type: ignore[misc]
    def load_weights(self, model: Any, model_config: Any) -> None:
        weights.fill(model)

    def load_model(self, vllm_config: Any, model_config: Any, **keywords: Any) -> Any:
        with _alone_on_the_gpu(Path(model_config.model)), _measured():
            return super().load_model(vllm_config, model_config, **keywords)


register_model_loader("dummy")(SeededLoader)


class Probes:
    """vLLM adds these methods to its worker. Importing them is what registers the loader."""

    get_model: Any

    def loading(self) -> dict[str, float]:
        """The last figure also has the KV cache, the CUDA graphs and a prefill's activations."""
        return _loading | {"PyTorch's, when serving (GiB)": torch.cuda.memory_reserved() / 2**30}

    def expert_kernels(self) -> list[str]:
        methods = [runner.routed_experts.quant_method for runner in _runners(self.get_model())]
        kernels = [
            each.moe_kernel.fused_experts if each.moe_kernel else each.experts for each in methods
        ]
        return sorted({type(kernel).__name__ for kernel in kernels})

    def start_counting(self) -> None:
        """Counts the tokens that go to each expert, in the steps too large for a CUDA graph."""
        for runner in _runners(self.get_model()):
            runner.counts = 0
            runner._apply_quant_method = _counting(runner, runner._apply_quant_method)

    def stop_counting(self) -> list[list[int]]:
        runners = _runners(self.get_model())
        for runner in runners:
            del runner._apply_quant_method
        return [runner.counts.tolist() for runner in runners]


def _runners(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, MoERunner)]


def _counting(runner: Any, apply: Any) -> Any:
    def count_and_apply(*, router_logits: Any, **keywords: Any) -> Any:
        chosen = router_logits.topk(runner.moe_config.experts_per_token).indices
        runner.counts += chosen.flatten().bincount(minlength=router_logits.shape[1])
        return apply(router_logits=router_logits, **keywords)

    return count_and_apply


@contextmanager
def _alone_on_the_gpu(folder: Path) -> Iterator[None]:
    """Has the engines load in turn while the others rest, since memory is measured per device.

    Each engine's model is in its own folder. They share a parent, and are marked with files.
    """
    folders = sorted(folder.parent.iterdir())

    def wait_for(mark: str, among: list[Path]) -> None:
        while not all((each / mark).exists() for each in among):
            time.sleep(0.05)

    (folder / "ready").touch()
    wait_for("ready", folders)
    wait_for("loaded", folders[: folders.index(folder)])
    yield
    (folder / "loaded").touch()
    wait_for("loaded", folders)


@contextmanager
def _measured() -> Iterator[None]:
    """Asks the driver for the free memory, which also counts what is allocated outside PyTorch."""
    device, done = torch.cuda.current_device(), threading.Event()
    free = [torch.cuda.mem_get_info(device)[0]]

    def sample() -> None:
        while not done.wait(0.001):
            free.append(torch.cuda.mem_get_info(device)[0])

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    start = time.perf_counter()
    try:
        yield
        torch.cuda.synchronize()
        _loading["Load (s)"] = time.perf_counter() - start
    finally:
        done.set()
        sampler.join()
    free.append(torch.cuda.mem_get_info(device)[0])
    _loading["Peak while loading (GiB)"] = (free[0] - min(free)) / 2**30
    _loading["After loading (GiB)"] = (free[0] - free[-1]) / 2**30
