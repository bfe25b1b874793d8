"""Prints a region as text that a person can read. `gelu(linear(x, w, bias))` begins

region m=16: bf16 @ bf16, summed in f32
  in  a: bf16[16, 4096], b: bf16[1024, 4096], c: bf16[1024]
  out out: bf16[16, 1024]
  section n=1024
    acc0 += a[m*4096 + k] @ b[k + n*4096] over k=4096
    v3 = add(acc0, f32(c[n]))
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from .indexing import Access, Term
from .program import Memory, Op, Program
from .region import Buffer, Region, Section
from .sizes import Size, describe, is_static, prod

_INLINE_WIDTH = 48  # a value that is used once stands where it is used, unless it is longer than this


def format_region(region: Region) -> str:
    types = region.types
    batch = "" if region.batch == 1 else f"b={_size(region.batch)} "
    scaling = f", {types.scaling} scales" if types.scaling else ""
    lines = [
        f"region {batch}m={_size(region.m)}: {types.lhs.short} @ {types.rhs.short}, "
        f"summed in {types.accumulator.short}{scaling}",
        f"  in  {', '.join(map(_buffer, region.inputs))}",
        f"  out {', '.join(map(_buffer, region.outputs))}",
    ]
    if region.is_chain:
        lines.append(f"  passed on {', '.join(map(_buffer, region.intermediates))}")
    if groups := region.groups:
        lines.append(f"  {groups.count} groups along {groups.axis}, which end at {groups.ends}")
    for i, statistic in enumerate(region.statistics):
        steps, (value,) = _program(statistic.program, [len(statistic.program) - 1], f"s{i}_")
        total = f"stat{i} = {statistic.reduction.combine} of {value} over k={_size(statistic.reduction.extent)}"
        lines += [f"  {line}" for line in (*steps, total)]
    for section in region.sections:
        lines += [f"  section n={_size(section.n)}", *(f"    {line}" for line in _section(section))]
    return "\n".join(lines)


def _access(access: Access) -> str:
    offset = [] if access.offset == 0 and access.terms else [_size(access.offset)]
    return " + ".join([*map(_term, access.terms), *offset])


def _section(section: Section) -> Iterator[str]:
    for product in section.products:
        values = []
        for stem, program in zip(("l", "r", "ls", "rs"), product.programs, strict=False):
            steps, (value,) = _program(program, [len(program) - 1], stem)
            values.append(value)
            yield from steps
        scales = f", scaled by {' and '.join(values[2:])}" if product.scales else ""
        yield f"acc{product.accumulator} += {values[0]} @ {values[1]} over k={_size(product.k)}{scales}"
    results = [value for store in section.stores for value in store.values]
    steps, values = _program(section.epilogue, results, "v")
    text = dict(zip(results, values, strict=True))
    yield from steps
    for store in section.stores:
        yield f"{_memory(store.memory, [text[index] for index in store.values[1:]])} = {text[store.value]}"


def _program(program: Program, results: Sequence[int], stem: str) -> tuple[list[str], list[str]]:
    """Returns the lines that name values, and the text of each result."""
    uses = Counter([*(arg for op in program for arg in op.args), *results])
    lines: list[str] = []
    texts: list[str] = []
    for i, op in enumerate(program):
        text = _op(op, [texts[arg] for arg in op.args])
        if op.args and (uses[i] > 1 or len(text) > _INLINE_WIDTH):
            lines.append(f"{stem}{i} = {text}")
            text = f"{stem}{i}"
        texts.append(text)
    return lines, [texts[result] for result in results]


def _op(op: Op, args: list[str]) -> str:
    if op.reduction and op.kind == "softmax":
        return f"{op.reduction.combine}({', sink '.join(args)})"
    if op.reduction and op.reduction.extent is None:
        best = f"{op.reduction.combine} {op.reduction.count} along {op.reduction.axis}"
        return f"{'positions' if op.kind == 'top' and not op.dtype.is_float else op.kind}({args[0]}, {best})"
    if op.reduction and args:
        return f"{op.reduction.combine}({args[0]}, each {op.reduction.extent} of {op.reduction.axis})"
    if op.kind == "checked" and op.memory and op.memory.gather:
        return f"checked({args[0]}, of {_size(op.memory.gather.size)})"
    if op.memory:
        place = {"position": _access(op.memory.access), "scalar": op.memory.tensor}.get(op.kind)
        return _memory(op.memory, args) if op.kind == "load" else f"{op.kind}({place or _memory(op.memory, args)})"
    match op.kind:
        case "constant":
            return str(op.literal)
        case "size":
            return _size(op.size)
        case "bitcast":
            return f"bits_as_{op.dtype.short}({args[0]})"
        case "product":
            return f"acc{op.index}"
        case "statistic":
            return f"stat{op.index}"
    return f"{op.dtype.short if op.kind == 'cast' else op.kind}({', '.join(args)})"


def _memory(memory: Memory, index: Sequence[str]) -> str:
    gathered = f"{index[0]}*{_size(memory.gather.stride)} + " if memory.gather else ""
    packed = f", packed {'x'.join(map(str, memory.tiles.encoding.inner_tiles))}" if memory.tiles else ""
    return f"{memory.tensor}[{gathered}{_access(memory.access)}{packed}]"


def _term(term: Term) -> str:
    text = term.subaxis.axis
    if term.subaxis.step != 1:
        text += f"//{_size(term.subaxis.step)}"
    if not term.subaxis.leading:
        text += f"%{_size(term.subaxis.extent)}"
    return text if term.stride == 1 else f"{text}*{_size(term.stride)}"


def _buffer(buffer: Buffer) -> str:
    text = f"{buffer.name}: {buffer.dtype.short}[{', '.join(map(_size, buffer.shape))}]"
    if any(stride != prod(buffer.shape[i + 1 :]) for i, stride in enumerate(buffer.strides) if buffer.shape[i] != 1):
        text += f" strides [{', '.join(map(_size, buffer.strides))}]"
    return text + (" in place" if buffer.mutated else " on the host" if buffer.on_host else "")


def _size(size: Size) -> str:
    text = str(describe(size))
    return text if is_static(size) or text.isidentifier() else f"({text})"
