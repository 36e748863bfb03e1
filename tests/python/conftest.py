import os

import pytest
from hypothesis import settings

import samples
from switchglu import SwitchGLU, _core

settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def _default_options():
    with pytest.MonkeyPatch.context() as patch:
        for name in {"SWITCHGLU_FUSED", "SWITCHGLU_FUSED_MAX_DFF", "SWITCHGLU_TRACE"} & {
            *os.environ
        }:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def weights():
    """Shared, so no test may change it."""
    return samples.layer(bias=True)


@pytest.fixture(scope="session")
def layer(weights):
    return SwitchGLU.from_weights(weights, samples.PREFIX)


@pytest.fixture
def gpu():
    """PyTorch's first GPU. Without one the test is skipped, unless SWITCHGLU_REQUIRE names cuda."""
    torch = pytest.importorskip("torch")
    has_gpu = _core.cuda_device_count() > 0 and torch.cuda.is_available()
    if not has_gpu and "cuda" not in os.environ.get("SWITCHGLU_REQUIRE", ""):
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    return pytest.importorskip("torch").device("cpu")
