"""The vLLM plug-in. vLLM calls `register` in each of its processes, whether it is wanted or not."""

import logging
import os

__all__ = ["register"]

# The plug-in relies on vLLM's private names, so each release is read and tested before it is added.
RELEASES = ["0.36"]

# vLLM only gives handlers to the loggers under its own name.
logger = logging.getLogger("vllm.switchglu")


def register() -> None:
    """Puts the layer under vLLM's routed experts, if SWITCHGLU_VLLM is 1 or `always`."""
    setting = os.environ.get("SWITCHGLU_VLLM") or "0"
    if setting == "0":
        return
    if setting not in ("1", "always"):
        raise ValueError(f"SWITCHGLU_VLLM is {setting!r}: expected 0, 1 or always")

    from vllm import __version__ as release

    if ".".join(release.split(".")[:2]) not in RELEASES:
        message = "switchglu runs no expert layers: it is tested with vLLM %s, and this is %s"
        logger.warning(message, " and ".join(RELEASES), release)
        return

    from .hooks import install

    install(logger, always=setting == "always")
