"""The builder of one kernel's IR, with the parameters that lowering has declared."""

from collections.abc import Sequence
from dataclasses import replace

from ...analysis.addressing import INT32_LIMIT
from ...ir import DType
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.builder import KernelBuilder
from ..kernel_ir.nodes import INT, OPAQUE, Expr, Global, Index, Type, Var, binary
from ..parameters import Aligned, Parameter, Role, region_parameters


def greatest(values: Sequence[Index]) -> Index:
    """Returns the maximum of the values, as an expression that the host evaluates."""
    return values[0] if len(values) == 1 else ops.call("max", *values, gives=INT)


class Emitter(KernelBuilder):
    def __init__(self, context: Context) -> None:
        self.context = context
        self.region = context.region
        self.config = context.config
        self.target = context.target
        self.parameters = {parameter.name: parameter for parameter in region_parameters(self.region, self.target)}
        super().__init__([*self.parameters, "INDEX"])
        self._views: dict[str, Var] = {}
        self.index_type: DType | Var | None = DType.I64 if context.always_wide else None

    def declare(self, parameter: Parameter) -> Var:
        self.parameters[parameter.name] = parameter
        return parameter.var

    def choose_index_type_at_launch(self, offsets: Sequence[Index]) -> None:
        """Gives offsets 64 bits in a launch where any of these values, which the host evaluates, needs them."""
        choice = ops.call("if", binary(">=", greatest(offsets), INT32_LIMIT), Global("tl.int64"), Global("tl.int32"))
        self.index_type = self.declare(Parameter(Var("INDEX", OPAQUE), Role.INDEX, "constexpr", choice))

    def widen(self, index: Expr) -> Expr:
        """Casts an index to the kernel's type of offsets."""
        return ops.call(".to", index, self.index_type, gives=index.type) if self.index_type else index

    def arange(self, length: int) -> Expr:
        return self.widen(ops.arange(length))

    def tensor(self, name: str) -> Var:
        return self._views.get(name) or self.parameters[name].var

    def aligned(self, name: str) -> Var:
        """Returns a tensor, and requires it to start at a multiple of 16 bytes. Any other call runs the fallback."""
        return self.declare(replace(self.parameters[name], guards=(Aligned(name),)))

    def viewed_as(self, name: str, dtype: DType) -> str:
        """Views a tensor as int32 words or as their int16 halves, and returns the view's name."""
        pointer, gives = ops.call("tl.pointer_type", dtype), Type(dtype, kind="pointer")
        stem = f"{name}_words" if dtype is DType.I32 else f"{name}_halves"
        view = self.let(stem, ops.call(".to", self.aligned(name), pointer, gives=gives))
        self._views[view.name] = view
        return view.name
