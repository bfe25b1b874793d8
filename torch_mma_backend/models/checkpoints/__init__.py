"""Loads a quantised checkpoint as a Transformers model whose weights stay packed.

folder.py       finds a checkpoint's files, and reads its configs and tensors
methods/        reads a `quantization_config`, and gives each layer its scheme
formats.py      the layouts of packed weights, and the plain PyTorch that unpacks them
activations.py  the rounding of a layer's input, as in W8A8
places.py       which parameter of the model each weight of the checkpoint stands for
filling.py      checks the checkpoint's tensors, and gives them to the model
modules.py      a module whose weight is unpacked where it is used
quantiser.py    the hooks through which Transformers loads, saves, compiles and trains such a model
loading.py      the entry points

Transformers is imported only when a model is asked for.
"""

from .folder import model_class, read_config, why_not_loaded
from .loading import load_quantised, pack_as_configured

__all__ = ["load_quantised", "model_class", "pack_as_configured", "read_config", "why_not_loaded"]
