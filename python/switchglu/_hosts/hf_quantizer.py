"""The quantizer that transformers consults while `from_pretrained` loads a model."""

from __future__ import annotations

from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import hf_experts, hf_rules
from .layers import DeclinedError


@register_quantization_config(hf_experts.NAME)
class Settings(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, **_: Any) -> None:
        self.quant_method = hf_experts.NAME


@register_quantizer(hf_experts.NAME)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Keeps transformers from loading the experts. It is removed once they are attached."""

    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, **_: Any) -> None:
        if self.pre_quantized:
            raise ValueError("this config is of a model that switchglu loaded: it has no weights")

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.shapes = {}
        """E, H and I of each experts module, by name."""
        for name, module in hf_rules.find(model).items():
            try:
                hf_rules.check_code(module)
                hf_rules.check_parts(module)
            except DeclinedError as error:
                raise ValueError(f"switchglu cannot run {name}: {error}") from error
            self.shapes[name] = hf_rules.shape_of(module)
            hf_experts.drop_weights(module)
        self._other_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # Where there is a quantizer, some releases of transformers take a tensor of any shape.
        self.mismatches = [
            (name, tensor.shape, self._other_shapes[name])
            for name, tensor in model.state_dict().items()
            if tensor.shape != self._other_shapes[name]
        ]
        return model
