"""The name under which the command line knows `pack_as_configured`."""

from ...models.checkpoints import pack_as_configured as follow_quantization_config

__all__ = ["follow_quantization_config"]
