"""What `triton.language` and a kernel's Python syntax mean while the interpreter runs."""

import ast
import builtins
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from torch_mma_backend.compat.interpreter.numerics import AS_BITS, LIBDEVICE, STORAGE, encode
from torch_mma_backend.compat.interpreter.semantic import SEMANTIC
from torch_mma_backend.errors import MmaError

from ..gate import parse

Function = Callable[..., Any]
Patch = tuple[object, str, object]


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def scalar(value: float, dtype: tl.dtype) -> tl.tensor:
    if dtype.is_ptr():
        data = np.array([value], np.uint64)
    elif dtype.is_floating():
        data = encode(np.array([value], np.float64), dtype.name)
    else:
        data = np.array([value], STORAGE[dtype.name])
    return tl.tensor(TensorHandle(data, dtype), dtype)


def _block(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    if not data.shape:
        return tl.tensor(TensorHandle(data.reshape(1), dtype), dtype)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    start, stop = (0, arg1) if _unwrap(arg2) is None else (arg1, arg2)
    return range(start, stop, 1 if _unwrap(step) is None else step)


def _range(arg1: Any, arg2: Any = None, step: Any = None, *_: object, **__: object) -> Iterator[tl.tensor]:
    """Iterate as a run-time loop does, whose variable is a Triton scalar as wide as the widest bound."""
    types = [SEMANTIC.to_tensor(x).dtype for x in (arg1, arg2, step) if _unwrap(x) is not None]
    dtype = reduce(SEMANTIC.integer_promote_impl, types, tl.int32)
    return (scalar(i, dtype) for i in _static_range(arg1, arg2, step))


def _assigned(value: Any) -> Any:
    """Make a run-time value of a number, as a plain assignment does."""
    if isinstance(value, tl.tensor):
        return value
    if type(value) is tuple:
        return tuple(map(_assigned, value))
    value = _unwrap(value)
    return SEMANTIC.to_tensor(value) if isinstance(value, int | float) else value


def _extremum(on_numbers: Function, on_tensors: str, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(getattr(tl, on_tensors), values)
    return on_numbers(*values)


def _logical(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` work lane by lane, and only a compile-time operand cuts them short."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    return reduce(SEMANTIC.logical_or if is_or else SEMANTIC.logical_and, tensors) if tensors else value


def _not(value: Any) -> Any:
    return SEMANTIC.not_(value) if isinstance(value, tl.tensor) else not value


_SCOPE = {
    "range": _range,
    "min": partial(_extremum, builtins.min, "minimum"),
    "max": partial(_extremum, builtins.max, "maximum"),
    "_mma_assigned": _assigned,
    "_mma_logical": _logical,
    "_mma_not": _not,
}


class _Rewriter(ast.NodeTransformer):
    """Routes the syntax that Triton's compiler reads its own way through the functions above."""

    def _call(self, name: str, *arguments: ast.expr) -> ast.expr:
        call = ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
        return ast.copy_location(call, arguments[0]) if hasattr(arguments[0], "lineno") else call

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self._call("_mma_assigned", self.visit(node.value))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        call = self._call("_mma_logical", ast.Constant(isinstance(node.op, ast.Or)), *operands)
        return ast.copy_location(call, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._call("_mma_not", node.operand) if isinstance(node.op, ast.Not) else node


def as_python(kernel: JITFunction) -> Function:
    """Return the function to run in place of a kernel or a helper. It shares the original's globals."""
    if (function := kernel.__dict__.get("_mma_interpreted")) is not None:
        return function
    original = kernel.fn
    definition: Any = _Rewriter().visit(parse(kernel.src).body[0])
    definition.returns, definition.args.defaults = None, []
    for parameter in definition.args.args:
        parameter.annotation = None
    cells = zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)
    scope = {name: value for name, value in _SCOPE.items() if name not in original.__globals__}
    scope |= {name: _bound(value) for name, value in original.__globals__.items() if tl.core.is_builtin(value)}
    scope |= {name: cell.cell_contents for name, cell in cells}
    # An enclosing function supplies our names without adding them to the kernel's module.
    name, definition.name = definition.name, "_mma_function"
    module: Any = parse(f"def enclose({', '.join(scope)}): return _mma_function")
    decorators = "".join(kernel.raw_src).partition("def ")[0].count("\n")
    ast.increment_lineno(ast.fix_missing_locations(definition), original.__code__.co_firstlineno + decorators - 1)
    module.body[0].body.insert(0, definition)
    namespace: dict[str, Any] = {}
    exec(compile(module, original.__code__.co_filename, "exec"), original.__globals__, namespace)
    function = namespace["enclose"](**scope)
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = function.__qualname__ = name
    function.__defaults__ = original.__defaults__
    function.__signature__ = inspect.signature(function)
    kernel._mma_interpreted = function
    return function


def _call_helper(helper: JITFunction, /, *args: object, **kwargs: object) -> Any:
    return as_python(helper)(*args, **kwargs)


def _combine(combine: JITFunction, inputs: list[tl.tensor], *sides: Iterable[np.ndarray]) -> list[np.ndarray]:
    blocks = [_block(data, x.dtype) for side in sides for data, x in zip(side, inputs, strict=True)]
    results = combine(*blocks)
    return [x.handle.data for x in ([results] if isinstance(results, tl.tensor) else results)]


def _reduce(input: Any, axis: Any, combine_fn: JITFunction, keep_dims: Any = False, **_: object) -> Any:
    """Combine neighbours until one is left, so that a row's result does not depend on the other rows."""
    inputs = [input] if isinstance(input, tl.tensor) else list(input)
    axis, rank = _unwrap(axis), len(inputs[0].shape)
    parts = [x.handle.data.ravel() if axis is None else np.moveaxis(x.handle.data, axis, 0) for x in inputs]
    is_plain_sum = combine_fn is tl.standard._sum_combine and inputs[0].dtype.name not in {"int1", *AS_BITS}
    while len(parts[0]) > 1:
        even, odd = [part[::2] for part in parts], [part[1::2] for part in parts]
        parts = [even[0] + odd[0]] if is_plain_sum else _combine(combine_fn, inputs, even, odd)
    parts = [part[0, ...] for part in parts]
    if keep_dims:
        parts = [np.expand_dims(part, tuple(range(rank)) if axis is None else axis) for part in parts]
    results = tuple(_block(part, x.dtype) for part, x in zip(parts, inputs, strict=True))
    return results[0] if isinstance(input, tl.tensor) else results


def _scan(input: Any, axis: Any, combine_fn: JITFunction, reverse: Any = False, **_: object) -> Any:
    """Scan in steps, each of which combines every lane with the one twice as far back as in the step before."""
    inputs = [input] if isinstance(input, tl.tensor) else list(input)
    axis = _unwrap(axis)
    order = -1 if reverse else 1
    distance = 1
    parts = [np.moveaxis(x.handle.data, axis, 0)[::order] for x in inputs]
    while distance < len(parts[0]):
        combined = _combine(combine_fn, inputs, [np.roll(part, distance, 0) for part in parts], parts)
        parts = [np.concatenate([a[:distance], b[distance:]]) for a, b in zip(parts, combined, strict=True)]
        distance *= 2
    parts = [np.moveaxis(part[::order], 0, axis) for part in parts]
    results = tuple(_block(part, x.dtype) for part, x in zip(parts, inputs, strict=True))
    return results[0] if isinstance(input, tl.tensor) else results


def _libdevice(name: str, *operands: Any) -> tl.tensor:
    x, *others = map(SEMANTIC.to_tensor, operands)
    allowed = (x.dtype, tl.int32) if name == "pow" else (x.dtype,)
    if x.dtype not in (tl.float32, tl.float64) or any(other.dtype not in allowed for other in others):
        types = ", ".join(operand.dtype.name for operand in (x, *others))
        raise MmaError(f"libdevice.{name} takes all fp32 or all fp64, not {types}.")
    if others:
        x, others[0] = SEMANTIC.broadcast_impl_value(x, others[0])
    result = LIBDEVICE[name](*(operand.handle.data.astype(np.float64) for operand in (x, *others)))
    return tl.tensor(TensorHandle(encode(result, x.dtype.name), x.dtype), x.type)


def _static_assert(cond: Any, msg: Any = "") -> None:
    if not cond:
        raise MmaError(f"A kernel's static assertion failed: {_unwrap(msg)}")


def _multiple_of(input: Any, values: Any) -> Any:
    """Check the hint where that is simple, since a false one gives wrong results on a GPU."""
    is_scalar = isinstance(input, tl.tensor) and not input.type.is_block()
    if is_scalar and isinstance(step := _unwrap(values), int) and input.handle.data.item() % step:
        raise MmaError(f"tl.multiple_of promised a multiple of {step}, not {input.handle.data.item()}.")
    return input


def _bound(builtin: Function) -> Function:
    def call(*args: object, **kwargs: object) -> Any:
        kwargs["_semantic"] = SEMANTIC
        return builtin(*args, **kwargs)

    return call


def _method(function: Function) -> Function:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _yielding_to_tensors(operator: Function) -> Function:
    """Make `constexpr + tensor` a tensor, not a constexpr that holds one."""
    return lambda self, other: NotImplemented if isinstance(other, tl.tensor) else operator(self, other)


def _memoised_constructors() -> list[Patch]:
    """Validating and wrapping shapes is most of an operation's fixed cost, so do it once for each."""
    block_init, tensor_init = tl.block_type.__init__, tl.tensor.__init__
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    retyped: dict[tuple[str, str], tl.block_type] = {}
    shapes: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def init_block(self: Any, element_ty: tl.dtype, shape: Any) -> None:
        sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
        if any(type(size) is not int for size in sizes):
            return block_init(self, element_ty, shape)
        if (key := (element_ty.name, *sizes)) not in blocks:
            block_init(self, element_ty, shape)
            blocks[key] = {**vars(self), "_mma_sizes": tuple(sizes)}
        vars(self).update(blocks[key])

    def with_element(self: Any, element_ty: tl.dtype) -> tl.block_type:
        if (key := (self.name, element_ty.name)) not in retyped:
            retyped[key] = tl.block_type(element_ty, self.shape)
        return retyped[key]

    def init_tensor(self: Any, handle: TensorHandle, type: tl.dtype) -> None:
        sizes = getattr(type, "_mma_sizes", None) if type.is_block() else ()
        if sizes in shapes:
            self.handle = handle
            self.type = type
            self.dtype = type.scalar
            self.shape, self.numel = shapes[sizes]
            return
        tensor_init(self, handle, type)
        if sizes is not None:
            shapes[sizes] = self.shape, self.numel

    return [
        (tl.block_type, "__init__", init_block),
        (tl.block_type, "with_element_ty", with_element),
        (tl.tensor, "__init__", init_tensor),
    ]


@cache
def patches() -> list[Patch]:
    """Return every attribute to replace while a kernel runs. Call it first while none is replaced."""
    found: list[Patch] = [(JITFunction, "__call__", _call_helper), *_memoised_constructors()]
    for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        for name, member in vars(owner).items():
            if tl.core.is_builtin(member):
                found.append((owner, name, _bound(member)))
            elif owner is tl.tensor and isinstance(member, JITFunction):
                found.append((owner, name, _method(member)))
    functions = {
        "range": _range,
        "static_range": _static_range,
        "static_assert": _static_assert,
        "static_print": print,
        "reduce": _reduce,
        "associative_scan": _scan,
        "multiple_of": _multiple_of,
        "max_contiguous": lambda input, values: input,
        "max_constancy": lambda input, values: input,
    }
    found += [(owner, name, function) for owner in (tl, tl.core) for name, function in functions.items()]
    found += [(libdevice, name, partial(_libdevice, name)) for name in LIBDEVICE]
    found += [(cuda, name, lambda: None) for name in ("gdc_wait", "gdc_launch_dependents")]
    found += [(kind, "to_ir", lambda self, _: self) for kind in (tl.dtype, tl.pointer_type, tl.block_type)]
    operators = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
    for name in (f"__{operator}__" for operator in operators.split()):
        found.append((tl.constexpr, name, _yielding_to_tensors(getattr(tl.constexpr, name))))
    return [
        *found,
        (tl.tensor, "reduce", _reduce),
        (tl.tensor, "associative_scan", _scan),
        (tl.tensor, "T", property(lambda self: tl.trans(self))),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        # Triton's own code writes `if mask` for "a mask was given".
        (tl.tensor, "__bool__", lambda self: self.type.is_block() or bool(self.handle.data.item())),
        (tl.tensor, "__str__", lambda self: str(self.handle.data)),
        (TensorHandle, "__post_init__", lambda self: None),
    ]
