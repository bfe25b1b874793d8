"""The entry points: a model from a quantised checkpoint, or from its config alone."""

import copy
import math
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ...errors import MmaError, OptionError
from .filling import Filling, pack_empty
from .folder import HUB_OPTIONS, Folder, Tensors, model_class, read_object, require_recent_libraries
from .formats import FLOATS
from .methods import Settings, method_of

# These arguments of `from_pretrained` would take the weights from elsewhere, or would cut packed tensors up.
_REFUSED = ("quantization_config", "state_dict", "gguf_file", "tp_plan", "tp_size", "distributed_config", "device_mesh")
# A model's constructor raises these for a value of its config that it can't use.
_BUILD_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RuntimeError)


def load_quantised(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Loads a Transformers model whose weights stay packed, and are unpacked in plain PyTorch.

    It takes the keyword arguments of `from_pretrained`, and `device`. On the "meta" device only the config is read.
    No code of the checkpoint's is run, even with `trust_remote_code`.
    """
    require_recent_libraries()
    if refused := [key for key in _REFUSED if kwargs.pop(key, None) is not None]:
        raise OptionError(f"load_quantised takes no {refused[0]}: it loads a whole checkpoint as that is stored.")
    folder = Folder(name_or_folder, **{key: kwargs.pop(key, None) for key in HUB_OPTIONS})
    device = _device(kwargs.pop("device", None))
    if device is not None and kwargs.get("device_map") is not None:
        raise OptionError("Give load_quantised a device or a device_map, not both.")
    dtype = _dtype(kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
    given = kwargs.pop("config", None)
    kwargs.pop("trust_remote_code", None)
    arguments = list(kwargs)
    config, source, unused = folder.config(**kwargs)
    kwargs = kwargs if given else unused
    if not (values := getattr(config, "quantization_config", None)):
        raise MmaError(f"{source} has no quantization_config, so the model is not quantised. Use from_pretrained.")
    method = method_of(Settings(values, str(source)))
    kind = model_class(config)
    config = _without_quantisation(given or config)
    origin = "the given config" if given else folder.find("config.json")
    dtype = dtype or config.dtype
    if dtype is not None and dtype not in FLOATS:
        raise MmaError(f"No model can compute in the dtype of {origin}, {dtype}. Give load_quantised a dtype.")
    if device is not None and device.type == "meta":
        try:
            with device:
                model = kind._from_config(config, dtype=dtype).eval()
        except _BUILD_ERRORS as error:
            raise _not_built(origin, arguments, error) from error
        pack_empty(model, method)
        model.config.quantization_config = values
        return model
    tensors = Tensors(folder, kwargs.pop("variant", None))
    filling = Filling(method, tensors, kwargs.get("key_mapping"))
    wants_info = kwargs.pop("output_loading_info", False)
    try:
        model, info = _from_pretrained(kind, config, dtype or _stored_dtype(tensors), folder, filling, kwargs)
    except _BUILD_ERRORS as error:
        if filling.has_model or isinstance(error, MmaError):
            raise
        raise _not_built(origin, arguments, error) from error
    model.name_or_path = model.config.name_or_path = folder.name
    if device is not None:
        model.to(device)
    return (model, info) if wants_info else model


def pack_as_configured(model: Any) -> str:
    """Packs a model on the meta device as its config says. Returns what it did, or why it did nothing, in words."""
    values = getattr(model.config, "quantization_config", None)
    if not values or getattr(model, "is_quantized", False):
        return ""
    values = values if isinstance(values, dict) else values.to_dict()
    try:
        schemes = pack_empty(model, method_of(Settings(values, "config.json")))
    except MmaError as error:
        named = f"We don't know its quantization_config (method {values.get('quant_method')!r})"
        return f"{named}, so this is the model with wide weights. {str(error).removesuffix('.')}"
    counts = Counter(scheme.format.label for scheme in schemes)
    if not counts:
        return "Its quantization_config packs none of its weights"
    said = " and ".join(f"{count} of its weights are {label}" for label, count in counts.items())
    return f"{said}, as mma.load_quantised holds them"


def _from_pretrained(
    kind: Any, config: Any, dtype: torch.dtype, folder: Folder, filling: Filling, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Has Transformers build and fill the model. It gets tensors and no folder, so it finds nothing there to run."""
    from transformers import GenerationConfig

    from .quantiser import PackedConfig

    if "generation_config" not in kwargs and (path := folder.find("generation_config.json")):
        try:
            kwargs["generation_config"] = GenerationConfig.from_dict(read_object(path))
        except (ValueError, TypeError) as error:
            raise MmaError(f"Transformers can't read {path}: {error}") from error
    if folder.is_local and (path := folder.find("adapter_config.json")):
        warnings.warn(f"The adapter of {path} is not loaded. Use peft.PeftModel.from_pretrained.", stacklevel=3)
    # The Hub's kernels would be opaque to the compiler. A wrong shape gets our own error, which names its file.
    options = {"use_kernels": False} | kwargs | {"ignore_mismatched_sizes": True, "output_loading_info": True}
    model, info = kind.from_pretrained(
        None, config=config, dtype=dtype, state_dict=filling.state, quantization_config=PackedConfig(filling), **options
    )
    if info["missing_keys"]:
        raise filling.tensors.error(min(info["missing_keys"]), "is missing")
    if info["mismatched_keys"]:
        name, found, needed = min(info["mismatched_keys"])
        cause = f"has the shape {list(found)}, but the config needs {list(needed)}"
        raise filling.tensors.error(filling.sources.get(name, name), cause)
    return model, info


def _not_built(origin: Path | str | None, arguments: list[str], error: Exception) -> MmaError:
    given = f" with your {', '.join(arguments)}" if arguments else ""
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return MmaError(f"Transformers can't build a model from {origin}{given}: {cause}")


def _without_quantisation(config: Any) -> Any:
    """Returns a copy of a config, from which Transformers would pick no quantiser of its own."""
    import transformers

    if not isinstance(config, transformers.PreTrainedConfig):
        raise OptionError(f"load_quantised's config must be a Transformers config, not {config!r}.")
    config = copy.deepcopy(config)
    for owner in config, config.get_text_config(decoder=True):
        vars(owner).pop("quantization_config", None)
    return config


def _device(given: Any) -> torch.device | None:
    try:
        return None if given is None else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise OptionError(
            f"device must be one of this machine's, such as 'cuda:0' or 'cpu', not {given!r}. "
            "To spread a model over several, give device_map='auto'."
        ) from error


def _dtype(*given: Any) -> torch.dtype | None:
    """Returns the type that the caller asks for, or None for the checkpoint's own."""
    asked = next((dtype for dtype in given if dtype not in (None, "auto")), None)
    dtype = getattr(torch, asked, asked) if isinstance(asked, str) else asked
    if dtype is not None and dtype not in FLOATS:
        raise OptionError(f"dtype must be float16, bfloat16, float32, float64 or 'auto', not {asked!r}.")
    return dtype


def _stored_dtype(tensors: Tensors) -> torch.dtype:
    """Returns the type of the largest wide tensor, which is usually the embedding."""
    wide = (name for name in tensors if name.endswith(".weight") and tensors.dtype(name) in FLOATS)
    largest = max(wide, key=lambda name: math.prod(tensors[name]), default=None)
    return tensors.dtype(largest) if largest else torch.get_default_dtype()
