"""Seeded weights under which tokens spread over the experts, as vLLM's dummy weights do not.

The embedding is much larger than what the layers add to it, so each router sees mostly the token.
"""

from typing import Any

import torch

DEVIATION = 0.005  # of a projection's weights, in every format
FP8_DEVIATION = 64  # of the codes
INT4_DEVIATION = 4.3  # of the codes 1 to 15
MXFP4_SCALE = 127 - 9  # The codes' deviation is 2.9, and this scale is 2 to the power of -9.
CHUNK = 2**22  # elements, so that filling them adds little to the peak memory


def fill(model: Any) -> None:
    torch.manual_seed(0)
    has_fp8 = any(each.dtype == torch.float8_e4m3fn for each in model.parameters())
    for name, parameter in model.named_parameters():
        tensor, suffix = parameter.data, name.rpartition(".")[2]
        if tensor.numel() <= 2:  # a shape, or a scale of the KV cache
            continue
        if "scale" in suffix:
            scale = DEVIATION / (FP8_DEVIATION if has_fp8 else INT4_DEVIATION)
            tensor.fill_(MXFP4_SCALE if tensor.dtype == torch.uint8 else scale)
        elif suffix.endswith(("bias", "sinks")):
            tensor.zero_()
        elif "norm" in name:
            tensor.fill_(1)
        elif "embed" in name:
            tensor.normal_()
        elif name.endswith((".gate.weight", ".router.weight")):
            tensor.normal_(std=tensor.shape[1] ** -0.5)
        elif tensor.dtype == torch.float8_e4m3fn:
            for chunk in tensor.view(-1).split(CHUNK):
                codes = torch.randn_like(chunk, dtype=torch.bfloat16)
                chunk.copy_(codes.mul_(FP8_DEVIATION).clamp_(-448, 448))
        elif tensor.is_floating_point():
            tensor.normal_(std=DEVIATION)
        else:
            # Without the code 0, the mean is zero. A mean would add one vector to every token.
            for chunk in tensor.view(torch.uint8).view(-1).split(4 * CHUNK):
                chunk.random_(1, 16).add_(torch.empty_like(chunk).random_(1, 16), alpha=16)
