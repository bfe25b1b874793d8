"""Watching the operators that a program really runs, compiled or not."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

Observer = Callable[[str, Sequence[Any], Any], None]


class Watch(TorchDispatchMode):
    """Calls `observe(name, args, result)` after each operator on real tensors. Compilation goes on as usual."""

    supports_higher_order_operators = True

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self.observe = observe

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket") or FakeTensor in types or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # The subclass goes first, and we see the plain operators that it calls.
        if _is_written_in_torch(func):
            with self:
                return func._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # Outside inference mode, autograd has already taken `linear` and the like apart.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        self.observe(func.overloadpacket.__name__, args, result)
        return result


_COMPOSITE = DispatchKey.CompositeImplicitAutograd


def _is_written_in_torch(func: Any) -> bool:
    """Whether the operator is a `custom_op` with one Python body for all devices, which may well call matmuls."""
    definition = OPDEFS.get(func.name())
    return definition is not None and set(definition._backend_fns) == {None}


class GroupsInFloat64(TorchFunctionMode):
    """Runs experts' products group by group where they are in float64, which `grouped_mm` refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_grouped = func in (torch._grouped_mm, torch.ops.aten._grouped_mm, torch.ops.aten._grouped_mm.default)
        if not is_grouped or args[0].dtype != torch.float64 or (args[0].dim(), args[1].dim()) != (2, 3):
            return func(*args, **kwargs)
        *groups, beyond = args[0].tensor_split((args[2] if len(args) > 2 else kwargs["offs"]).tolist())
        products = [rows @ weight for rows, weight in zip(groups, args[1], strict=True)]
        return torch.cat([*products, beyond.new_zeros(len(beyond), args[1].shape[2])])


def named_tensors(tree: Any, stem: str) -> dict[str, torch.Tensor]:
    """Return the tensors in nested containers, by names such as `stem[0]['logits']`."""
    # Diffusers' outputs are mappings that torch can flatten, but not with their keys.
    leaves, _ = tree_flatten_with_path(tree, lambda node: isinstance(node, Mapping) and type(node) is not dict)
    found: dict[str, torch.Tensor] = {}
    for path, leaf in leaves:
        if isinstance(leaf, Mapping):
            found |= named_tensors(dict(leaf), stem + keystr(path))
        elif isinstance(leaf, torch.Tensor):
            found[stem + keystr(path)] = leaf
    return found


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, change, tree)


def copy_all(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source to its destination, in one launch."""
    torch._foreach_copy_(list(destinations), list(sources))
