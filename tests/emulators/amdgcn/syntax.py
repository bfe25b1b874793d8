"""Parses the text of one AMDGCN kernel."""

import ast
import re
from dataclasses import dataclass, field

import numpy as np

# The scalar registers that have names: the first of each, and how many.
_NAMED = {
    "vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "ttmp7": (115, 1), "ttmp8": (116, 1), "ttmp9": (117, 1),
    "m0": (124, 1), "exec": (126, 2), "exec_lo": (126, 1), "exec_hi": (127, 1), "null": (200, 2),
}  # fmt: skip
SCALAR_REGISTERS = 202
VECTOR_REGISTERS = 512
_FIRST_AGPR = 256  # the accumulation registers are kept after the others
# What RDNA spells in another way than CDNA.
_SPELLINGS = {
    "v_dual_": "v_", "_nc_": "_", "_num_": "_", "and_not1": "andn2", "or_not1": "orn2", "s_add_co_ci": "s_addc",
    "s_add_co_": "s_add_", "s_addk_co_": "s_addk_", "s_sub_co_": "s_sub_",
}  # fmt: skip
_WITH_COUNTERS = ("s_waitcnt", "s_delay", "s_sendmsg", "s_wait_alu", "s_setreg")


class Operand:
    """Its `kind` is "vector" or "scalar" for `count` registers from `first`, or else "constant" or "label"."""

    def __init__(self, text):
        self.text = text
        negated = re.fullmatch(r"neg\((.*)\)|-([vs|].*)", text)
        self.is_negated = bool(negated)
        text = negated[1] or negated[2] if negated else text
        self.is_sign_extended = text.startswith("sext(")
        text = text[5:-1] if self.is_sign_extended else text
        self.is_absolute = text.startswith("|")
        text = text.strip("|")
        self.is_high_half = text.endswith(".h")
        text = re.sub(r"\.[lh]$", "", text)
        self.first = self.value = None
        self.count = 1
        if text in _NAMED:
            self.kind = "scalar"
            self.first, self.count = _NAMED[text]
        elif registers := re.fullmatch(r"([vsa])\[?(\d+)(?::(\d+)\])?", text):
            file, first, last = registers.groups()
            self.kind = "scalar" if file == "s" else "vector"
            self.first = int(first) + (_FIRST_AGPR if file == "a" else 0)
            self.count = int(last or first) - int(first) + 1
        elif re.fullmatch(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)", text):
            self.kind = "constant"
            self.value = ast.literal_eval(text)
        else:
            self.kind = "label"
        self.registers = set() if self.first is None else {(self.kind, self.first + i) for i in range(self.count)}

    def constant_bits(self, kind="f32"):
        """A constant such as 1.0 has the width of the type that reads it."""
        if not isinstance(self.value, float):
            return self.value
        is_narrow = kind.endswith("16")
        return int(np.float16(self.value).view(np.uint16) if is_narrow else np.float32(self.value).view(np.uint32))


@dataclass
class Instruction:
    """`ds_read_b64 v[0:1], v2 offset:64` has two operands, and the modifiers `{"offset": 64}`."""

    name: str
    text: str
    operands: list[Operand] = field(default_factory=list)
    modifiers: dict = field(default_factory=dict)
    partner: "Instruction | None" = None  # that RDNA issues with it, as in `v_dual_a ... :: v_dual_b ...`

    def __post_init__(self):
        own = set().union(*(operand.registers for operand in self.operands))
        self.registers = own | (self.partner.registers if self.partner else set())


def parse(text):
    """The instructions, and the place among them of each label."""
    code = []
    labels = {}
    for line in text[: text.index(".Lfunc_end0:")].splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and line[0] != ".":
            code.append(_parse_instruction(line))
    return code, labels


def _parse_instruction(line):
    first, _, second = line.partition(" :: ")
    name, _, rest = first.partition(" ")
    if name.startswith(_WITH_COUNTERS):
        return Instruction(name, line, modifiers={key: int(n) for key, n in re.findall(r"(\w+)\((\d+)\)", rest)})
    modifiers = {"sdwa": True} if name.endswith("_sdwa") else {}

    def take_modifier(match):
        key, value = match.groups()
        modifiers[key] = True if value is None else ast.literal_eval(value) if re.match(r"[-\[\d]", value) else value
        return ""

    rest = re.sub(r"(?<!,) (\w+)(?::(\[.*?\]|\S+))?", take_modifier, rest)
    operands = [Operand(operand.strip()) for operand in rest.split(", ") if operand.strip()]
    name = re.sub(r"(_e32|_e64|_sdwa|_dpp)+$", "", name)
    for theirs, ours in _SPELLINGS.items():
        name = name.replace(theirs, ours)
    return Instruction(name, line, operands, modifiers, _parse_instruction(second) if second else None)
