"""Importing this skips a test module if PyTorch is missing."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

torch = pytest.importorskip("torch")


def to_tensor(array, device):
    if array.dtype == bfloat16:
        return to_tensor(array.view(np.int16), device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def to_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(bfloat16)
    return tensor.cpu().numpy()
