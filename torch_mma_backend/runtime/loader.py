"""The entry point of compiled graphs: `load(spec)` gives the function that their wrappers call."""

from functools import lru_cache, partial

from ..ir import codec
from ..ir.plan import Variant
from .program import Program, Run, program_for
from .settle import settle
from .spec import Spec


@lru_cache(maxsize=1024)
def load(text: str) -> Run:
    """Takes the region's inputs, its outputs, then its symbols. A range compiles when first called."""
    spec = codec.loads(Spec, text)
    program = program_for(spec)
    if not spec.interpreted:
        for variant in spec.plan.variants:
            program.redirect(variant.schedule, partial(_first_call, program, spec, variant))
    return program.run


def _first_call(program: Program, spec: Spec, variant: Variant, *args: object) -> None:
    settled = settle(spec, variant)
    launch = settled.program.launch(settled.schedule)
    program.redirect(variant.schedule, launch)
    launch(*args)
