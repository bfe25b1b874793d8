"""The builder of one kernel's IR, with the parameters that lowering has declared."""

from collections.abc import Sequence
from dataclasses import replace

from ...ir.dtype import DType
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.builder import KernelBuilder
from ..kernel_ir.nodes import INT, OPAQUE, Expr, Global, Index, Type, Var, binary
from ..parameters import Aligned, Parameter, Role, region_parameters

WIDE = 2**31  # the first offset that needs 64 bits


def greatest(values: Sequence[Index]) -> Index:
    """On the host."""
    return values[0] if len(values) == 1 else ops.call("max", *values, gives=INT)


class Emitter(KernelBuilder):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.parameters = {each.name: each for each in region_parameters(context.region, context.target)}
        super().__init__([*self.parameters, "INDEX"])
        self._views: dict[str, Var] = {}
        self.index_type: DType | Var | None = DType.I64 if context.always_wide else None

    def declare(self, parameter: Parameter) -> Var:
        self.parameters[parameter.name] = parameter
        return parameter.var

    def choose_index_type_at_launch(self, offsets: Sequence[Index]) -> None:
        """64 bits if any of these, which the host evaluates, needs them."""
        choice = ops.call("if", binary(">=", greatest(offsets), WIDE), Global("tl.int64"), Global("tl.int32"))
        self.index_type = self.declare(Parameter(Var("INDEX", OPAQUE), Role.INDEX, "constexpr", choice))

    def widen(self, index: Expr) -> Expr:
        """An index in the type of offsets."""
        return ops.call(".to", index, self.index_type, gives=index.type) if self.index_type else index

    def arange(self, length: int) -> Expr:
        return self.widen(ops.arange(length))

    def tensor(self, name: str) -> Var:
        return self._views.get(name) or self.parameters[name].var

    def aligned(self, name: str) -> Var:
        """A tensor that starts at a multiple of 16 bytes. A call in which it doesn't runs the fallback."""
        return self.declare(replace(self.parameters[name], guards=(Aligned(name),)))

    def viewed_as(self, name: str, dtype: DType) -> str:
        """The name of the same tensor as int32 words, or as their int16 halves."""
        pointer, gives = ops.call("tl.pointer_type", dtype), Type(dtype, kind="pointer")
        stem = f"{name}_words" if dtype is DType.I32 else f"{name}_halves"
        view = self.let(stem, ops.call(".to", self.aligned(name), pointer, gives=gives))
        self._views[view.name] = view
        return view.name
