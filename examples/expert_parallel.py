"""Spreads one layer's experts over the ranks, each of which brings tokens of its own.

torchrun --nproc-per-node 2 examples/expert_parallel.py MODEL PREFIX
"""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist

import switchglu
from switchglu.torch import ExpertParallel, SwitchGLU


def main() -> None:
    parser = argparse.ArgumentParser(description="Run one layer on several GPUs or processes.")
    parser.add_argument("model", help="a checkpoint folder")
    parser.add_argument("prefix", help="a layer that `switchglu inspect` lists")
    arguments = parser.parse_args()

    # NCCL needs a GPU for each rank.
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    # A rank that stalls gives the others an error after this long.
    dist.init_process_group(backend, timeout=timedelta(minutes=2))
    rank = dist.get_rank()

    layer = ExpertParallel.load(arguments.model, arguments.prefix, sharded=True, device=device)

    torch.manual_seed(rank)
    tokens = 4 + rank
    x = torch.randn(tokens, layer.layer.hidden_size, device=device)
    logits = torch.randn(tokens, layer.num_experts, device=device)  # in place of a router's
    indices, scores = switchglu.route(logits, switchglu.RoutingRule(top_k=2))
    y = layer(x, indices, scores)

    # Only to check the result does a rank load all the experts.
    expected = SwitchGLU.load(arguments.model, arguments.prefix, device=device)(x, indices, scores)
    difference = (y - expected).norm() / expected.norm()
    # One write, so that the ranks' lines do not mix.
    print(f"rank {rank}: experts {layer.experts}, relative difference {difference:.1e}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
