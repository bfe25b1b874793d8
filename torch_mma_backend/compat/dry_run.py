"""Runs the wrappers that Inductor writes on meta tensors, and tells an observer of each launch and allocation.

The wrapper is the real one, so its calls, its reuse of buffers and the moments at which it frees them are too.
Only its kernels are stand-ins.
"""

import ast
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import MemoryDep
from torch._inductor.graph import GraphLowering
from torch._inductor.loop_body import MemoryUsageType
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..errors import MmaError
from .gate import parse
from .stand_in import META

# Settings that need a device, or that would let a cache skip the wrapper.
PATCHES = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "triton.cudagraphs": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "benchmark_harness": False,
}

_ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "empty_permuted"}
_NO_KERNEL = _ALLOCATIONS | {"_unsafe_view", "_reinterpret_tensor", "set_", "resize_", "wait_tensor"}
_SCATTERS = {"index_put_", "_index_put_impl_", "scatter_", "scatter_add_", "scatter_reduce_", "index_add_"}
_GATHERS = {"index", "_unsafe_index", "index_select", "gather", "embedding"}


class Observer(Protocol):
    def launched(self, name: str, moved: int) -> None:
        """Note that one of Inductor's kernels, or a library's, reads and writes this many bytes."""

    def allocated(self, size: int) -> None:
        """Note an allocation of this many bytes, or a release if the size is negative."""

    def region(self, spec: str) -> Callable[..., None]:
        """Return what stands in for `loader.load(spec)`."""


@contextmanager
def dry_wrappers(observer: Observer) -> Iterator[None]:
    """Graphs that Inductor compiles inside the block take meta tensors, and launch nothing."""
    call_kernel = PythonWrapperCodegen.generate_kernel_call
    counted = weakref.WeakSet[Any]()  # a `foreach` node may become several kernels

    def call_and_count(wrapper: Any, name: str, *args: Any, **kwargs: Any) -> None:
        call_kernel(wrapper, name, *args, **kwargs)
        if (node := V.graph.scheduler.current_node) and node.is_gpu():
            wrapper.writeline(f"mma_launched({name!r}, {0 if node in counted else _kernel_bytes(node)})")
            counted.add(node)

    def load(graph: Any, code: Any) -> ModuleType:
        graph.cache_key = "dry"
        graph.cache_path = ""
        graph.cache_linemap = []
        return _load(code.value, graph.constants, observer)

    with (
        mock.patch.object(PythonWrapperCodegen, "generate_kernel_call", call_and_count),
        mock.patch.object(GraphLowering, "_compile_to_module_lines", load),
    ):
        yield


def _kernel_bytes(fused: Any) -> int:
    """Count what one of Inductor's kernels reads and writes: of each buffer, the part that its loops reach, once.

    Inductor's own count takes a slice for its whole tensor.
    """
    nodes = fused.get_nodes()
    made = {buffer.get_name(): buffer for node in nodes for buffer in node.get_outputs()}
    inside = {name for node in nodes for name in node.get_operation_names()}

    def is_stored(name: str) -> bool:
        users = (user for user in made[name].users if not user.is_weak)
        return bool(made[name].get_mutations()) or any(user.node.get_name() not in inside for user in users)

    reads = [(node, dep) for node in nodes for dep in node.read_writes.reads if dep.name not in made]
    writes = [(node, dep) for node in nodes for dep in node.read_writes.writes if is_stored(dep.name)]
    total = 0
    for deps in reads, writes:
        by_buffer: dict[str, list[Any]] = {}
        for node, dep in deps:
            if isinstance(dep, MemoryDep) or fused.is_extern():
                by_buffer.setdefault(V.graph.scheduler.mutation_real_name.get(dep.name, dep.name), []).append(
                    (node, dep)
                )
        total += sum(_buffer_bytes(name, accesses) for name, accesses in by_buffer.items())
    return total


def _buffer_bytes(name: str, deps: Iterable[tuple[Any, Any]]) -> int:
    buffer = V.graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return 0
    whole = _hint(math.prod(buffer.get_size()))
    # Two loops over the same elements may differ in shape, so parts are told apart by their start and their size.
    parts = {_part(node, dep) if isinstance(dep, MemoryDep) else (0, whole) for node, dep in deps}
    return int(min(sum(size for _, size in parts), whole) * buffer.get_dtype().itemsize)


def _part(node: Any, dep: Any) -> tuple[object, int]:
    """Return where an access starts, and how many elements it reaches."""
    used = [size for variable, size in dep.ranges.items() if dep.is_indirect() or variable in dep.index.free_symbols]
    elements = _hint(math.prod(used))
    if dep.is_indirect() and (body := getattr(node, "_body", None)):
        loads = (load for load in body.memory_usage[MemoryUsageType.LOAD] if load.buffer_name == dep.name)
        loops = [_loops_of(body, body.indexing_exprs[load.index_name]) for load in loads]
        picked = (_hint(math.prod(body.var_ranges[loop] for loop in own)) for own in loops)
        elements = min(elements, max(picked, default=elements))
    return dep.get_offset(), elements


def _loops_of(body: Any, index: Any) -> set[Any]:
    """Return the loops along which an index varies. Those of `table[rows[token], column]` leave out the heads."""
    loops = index.free_symbols & body.var_ranges.keys()
    for number, variable in enumerate(body.indirect_vars):
        if variable in index.free_symbols:
            sources = [node for node in body.root_block.graph.nodes if node.target == f"set_indirect{number}"]
            if not sources:  # it is computed under a mask
                return set(body.var_ranges)
            for source in sources:  # the list grows as it is read
                if source.target == "get_index":
                    loops |= _loops_of(body, body.indexing_exprs[source.args[0]])
                elif str(source.target).startswith("masked"):
                    return set(body.var_ranges)
                sources += [earlier for earlier in source.all_input_nodes if earlier not in sources]
    return set(loops)


def _hint(size: Any) -> int:
    sizes: Any = V.graph.sizevars
    return int((getattr(sizes, "optimization_hint", None) or sizes.size_hint)(size, fallback=0))


def _load(text: str, constants: dict[str, Tensor], observer: Observer) -> ModuleType:
    def empty(device: torch.device) -> Callable[..., Tensor]:
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)

    stand_ins = {
        "async_compile": _Idle(),
        "get_raw_stream": _Idle(),
        "triton_helpers": _Idle(),
        "mma_loader": SimpleNamespace(load=observer.region, note=_Idle()),
        "mma_launched": observer.launched,
        "empty_strided_cuda": empty(META),
        "empty_strided_cpu_pinned": empty(torch.device("cpu")),
        "copy_if_misaligned": lambda tensor: tensor,
        "copy_misaligned": lambda tensor: tensor,
        "device": lambda type, index=None: META if type == "cuda" else torch.device(type),
        **{name: _moved(value) for name, value in constants.items()},
    }
    module = ModuleType("dry_wrapper")
    for statement in parse(text).body:
        if isinstance(statement, ast.FunctionDef) and statement.decorator_list:
            vars(module)[statement.name] = _Idle()  # torch 2.16 defines its kernels in the wrapper itself
        # A torch with no CUDA can't import the function for the current stream.
        elif not (isinstance(statement, ast.ImportFrom) and statement.names[0].asname in stand_ins):
            exec(compile(ast.Module([statement], []), module.__name__, "exec"), vars(module))
        vars(module).update(stand_ins)
    call = module.call

    def watched(args: list[Any]) -> Any:
        with mock.patch.multiple(torch.cuda, _DeviceGuard=nullcontext, set_device=_Idle()), _Calls(observer):
            return call(args)

    vars(module).update(call=watched, key="dry", __file__=module.__name__)
    return module


def _moved(constant: Tensor) -> Tensor:
    if constant.device.type == "cpu":
        return constant
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return torch.empty_strided(constant.shape, constant.stride(), dtype=constant.dtype, device=META)


class _Idle:
    """Takes any call, and does nothing."""

    def __call__(self, *args: Any, **kwargs: Any) -> "_Idle":
        return self

    def __getattr__(self, name: str) -> "_Idle":
        return self


class _Calls(TorchDispatchMode):
    """Sees the wrapper's allocations, and its calls of libraries."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.higher_order.graphsafe_run_with_rng_state:
            func = args[0]
            args = args[1:]
            kwargs = {key: value for key, value in kwargs.items() if key != "rng_state"}
        name, given = getattr(func, "overloadpacket", func).__name__, _on_device([args, kwargs])
        if given and _depends_on_values(func):
            raise MmaError(f"What this program launches depends on its tensors' values, which {name} reads.")
        to_host = name == "copy_" and not args[0].is_meta  # there are no values to copy
        if isinstance(kwargs.get("out"), Tensor):
            result = kwargs["out"]  # some, such as `_scaled_mm.out`, have no meta kernel
        else:
            result = args[0] if to_host else func(*args, **kwargs)
        known = {id(tensor.untyped_storage()) for tensor in given}
        fresh = [tensor for tensor in _on_device(result) if id(tensor.untyped_storage()) not in known]
        for storage in {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in fresh}.values():
            self.observer.allocated(storage.nbytes())
            weakref.finalize(storage, self.observer.allocated, -storage.nbytes()).atexit = False
        if (given or fresh) and name not in _NO_KERNEL and not getattr(func, "is_view", False):
            self.observer.launched(name, _call_bytes(name, args, kwargs, result))
        return result


def _depends_on_values(func: Any) -> bool:
    """Whether the operator reads values. `index` has the tag only for masks, which Dynamo makes a graph break of."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return func is not torch.ops.aten.index.Tensor and bool(tags.intersection(getattr(func, "tags", ())))


class Operand(NamedTuple):
    """The elements of a tensor that a library's call is given."""

    start: Hashable  # its storage and its offset there
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def library_bytes(name: str, read: Sequence[Operand], written: Sequence[Operand]) -> int:
    """Count what a call of a library reads and writes, whether Inductor makes it or one of our regions does."""
    if name in _SCATTERS:  # they write as many elements as their last tensor has, however large their first is
        read, written = read[1:], read[1:][-1:]
    elif name in _GATHERS and read and written:
        read = [min(read[0], written[0], key=lambda operand: math.prod(operand.shape))._replace(start=None), *read[1:]]
    elif "scaled_dot_product" in name and "backward" not in name:
        written = written[:1]  # its statistics are the library's own affair
    elif "grouped_mm" in name and [len(operand.shape) for operand in read[:2]] == [2, 3]:
        rows, weights = read[:2]
        read = [rows, *(_reached(operand, weights.shape[0], rows.shape[0]) for operand in read[1:])]
    return _distinct_bytes(read) + _distinct_bytes(written)


def _reached(operand: Operand, experts: int, rows: int) -> Operand:
    """Return the part of the experts' weights or scales that is read. Each row reaches one expert."""
    if len(operand.shape) < 2 or operand.shape[0] != experts:
        return operand
    return operand._replace(shape=(min(experts, rows), *operand.shape[1:]))


def _distinct_bytes(operands: Iterable[Operand]) -> int:
    """Count the operands' bytes. A broadcast counts once, and so does one that is passed twice, as in `x @ x.T`."""
    sizes = {}
    for start, shape, strides, itemsize in operands:
        dims = sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if stride and size != 1)
        sizes[start, *dims] = math.prod(size for _, size in dims) * itemsize if all(shape) else 0
    return sum(sizes.values())


def _call_bytes(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    read = [args[1:] if name == "copy_" else args, [value for key, value in kwargs.items() if key != "out"]]
    return library_bytes(name, _operands(read), _operands(result))


def _operands(tree: Any) -> list[Operand]:
    return [
        Operand((id(tensor.untyped_storage()), tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.itemsize)
        for tensor in _on_device(tree)
    ]


def _on_device(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]
