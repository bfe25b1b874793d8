"""The hooks through which Transformers loads, saves, compiles and trains a model with packed weights."""

from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...errors import MmaError
from .filling import Deferred, Filling
from .modules import packed_modules, widen

_METHOD = "mma"


class PackedConfig(QuantizationConfigMixin):
    """Stands for the checkpoint's `quantization_config` during loading, so that Transformers calls no other library."""

    def __init__(self, filling: Filling) -> None:
        self.quant_method = _METHOD
        self.settings = dict(filling.method.settings.values)
        self.filling: Filling | None = filling

    def __deepcopy__(self, memo: Any) -> "PackedConfig":
        return self  # it holds open files

    def to_dict(self) -> dict[str, Any]:
        return dict(self.settings)


@register_quantizer(_METHOD)
class PackedQuantiser(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: PackedConfig, **unused: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        assert quantization_config.filling
        self.origins = quantization_config.filling.origins

    def _process_model_before_weight_loading(self, model: Any, **unused: Any) -> None:
        self.quantization_config.filling.prepare(model)

    def get_new_dtype(self, converter: Any, param: Deferred, dtype: torch.dtype | None) -> torch.dtype | None:
        return dtype if param.is_wide else None

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        for module in packed_modules(model):
            module.freeze()
        # PEFT's `prepare_model_for_kbit_training` knows a quantised model by a few marks, and only this one has no
        # other effect. With it, that turns on gradient checkpointing and leaves the model's type alone, as for GPTQ.
        model.hqq_quantized = True
        model.config.quantization_config = self.quantization_config.to_dict()
        self.quantization_config.filling = None
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Gives the packed tensors the ends of their names, and the shapes, that they had in the checkpoint."""
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        state = model.state_dict()
        saved = dict(self.origins.unread)
        for parameter, sources in self.origins.stacked.items():
            if parameter not in state:
                raise MmaError(
                    f"This model can't be saved in its checkpoint's format, since {parameter} has moved or gone. "
                    "If it has an adapter, save that with the PEFT model's own save_pretrained."
                )
            stack = state.pop(parameter)
            for i, (name, like) in enumerate(sources.items()):
                if stack.is_floating_point():  # a trainer may have widened every parameter's data
                    stack = stack.to(like.dtype)
                rows = stack.flatten().view(like.dtype).view(-1, *like.shape)
                saved[name] = rows[i] if len(rows) == len(sources) else rows[0].clone()  # experts share a table
        return state | saved, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        is_frozen = hasattr(model, "peft_config") or not any(tensor.requires_grad for tensor in model.parameters())
        for module in list(packed_modules(model)):
            widen(module, requires_grad=not is_frozen)
        del model.hqq_quantized
        return model if dtype in (None, model.config.dtype) else model.to(dtype)
