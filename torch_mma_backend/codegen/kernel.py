"""Builds one kernel: lower the region under its config, rewrite the result, and verify it."""

from dataclasses import dataclass

from ..analysis.addressing import INT32_LIMIT
from ..ir import Region
from ..ir.sizes import bounds
from ..targets import Target
from .config import Config, Context
from .kernel_ir import ops
from .kernel_ir.builder import verify_kernel
from .kernel_ir.nodes import INT, Block, Effect, For, Index, Var, read_in
from .kernel_ir.printing import print_kernel
from .lowering.emitter import Emitter, greatest
from .parameters import Guard, Parameter, Role, Within
from .rewrites import REWRITES
from .rewrites.hazards import must_avoid_ping_pong

FIRST_PROGRAM = Var("first_program", INT)


@dataclass(frozen=True)
class Kernel:
    """A kernel's IR, and what it takes to compile and launch it."""

    name: str
    context: Context
    parameters: tuple[Parameter, ...]
    body: Block
    programs: Index
    in_parts: bool  # the grid may exceed the hardware's limit, so each launch takes a part, from `FIRST_PROGRAM`

    @property
    def source(self) -> str:
        return print_kernel(self.name, self.parameters, self.body)

    @property
    def options(self) -> dict[str, object]:
        config = self.context.config
        optional = {
            "matrix_instr_nonkdim": config.mfma_size,
            "kpack": config.kpack if config.kpack > 1 else None,
            "waves_per_eu": config.waves_per_eu,
            "launch_pdl": config.dependent_launch,
        }
        stages = 1 if must_avoid_ping_pong(self.body, self.context) else config.stages
        # Without contraction every operation of an epilogue rounds, as it does in eager.
        always = {"num_warps": config.warps, "num_stages": stages, "enable_fp_fusion": False}
        return always | {name: value for name, value in optional.items() if value}

    @property
    def specialises_nested_loops(self) -> bool:
        """Whether warps are specialised in a loop over tiles that is not flattened into its K loop."""
        hints = (dict(loop.hints) for loop in self.body if isinstance(loop, For))
        return any("warp_specialize" in given and "flatten" not in given for given in hints)

    @property
    def guards(self) -> tuple[Guard, ...]:
        """A launch must meet these conditions, or else run its fallback."""
        context = self.context
        found = [guard for parameter in self.parameters for guard in parameter.guards]
        if context.config.uses_tma:
            depths = [product.k for product in context.region.products]
            found += [Within(ops.size(k), least=1) for k in depths if bounds(k)[0] <= 0]
            if context.large_offsets:
                largest = greatest([ops.size(offset) for offset in context.large_offsets])
                found.append(Within(largest, limit=INT32_LIMIT))
        return tuple(dict.fromkeys(found))


def build_kernel(name: str, region: Region, config: Config, target: Target) -> Kernel:
    context = Context(region, config, target)
    programs = config.grid(context)
    limit = target.arch.platform.max_programs
    # Where the limit is that of a 32-bit index, there is no memory for so many tiles.
    in_parts = limit < INT32_LIMIT - 1 and not (isinstance(programs, int) and programs <= limit)
    out = _lower(context, in_parts)
    body = out.block
    for rewrite in REWRITES:
        body = rewrite(body, context)
    used = read_in(body)
    parameters = sorted((parameter for parameter in out.parameters.values() if parameter.name in used), key=_position)
    verify_kernel(body, (parameter.var for parameter in parameters))
    return Kernel(name, context, tuple(parameters), body, programs, in_parts)


def _lower(context: Context, in_parts: bool) -> Emitter:
    out = Emitter(context)
    if context.config.dependent_launch:
        out.add(Effect(ops.call("tl.extra.cuda.gdc_wait")))
    if context.large_offsets and not (context.always_wide or context.config.uses_tma):
        out.choose_index_type_at_launch([ops.size(size) for size in context.large_offsets])
    for symbol in context.region.index_symbols if out.index_type else ():
        var = Var(symbol.name, INT)
        out.update(var, ops.call("tl.cast", var, out.index_type, gives=INT))
    context.config.emit(out, out.declare(Parameter(FIRST_PROGRAM, Role.SIZE, "", FIRST_PROGRAM)) if in_parts else 0)
    return out


def _position(parameter: Parameter) -> int:
    """Symbols keep their order, whichever of their two roles they have."""
    return list(Role).index(Role.SIZE if parameter.role is Role.STRIDE else parameter.role)
