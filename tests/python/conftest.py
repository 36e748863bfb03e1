import os

import pytest
from hypothesis import settings

import samples
from switchglu import SwitchGLU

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
