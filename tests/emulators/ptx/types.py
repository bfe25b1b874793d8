"""PTX's types, by their names in an opcode, such as "s32" or "bf16x2". A register holds only their bits."""

import numpy as np

from tests.emulators.floats import VALUES, to_bf16, to_fp8

NARROW_FLOATS = ("f16", "bf16", "e4m3", "e5m2")
NUMPY = {
    **{f"{letter}{8 * size}": np.dtype(f"u{size}") for letter in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{kind: np.dtype("u2" if "16" in kind else "u1") for kind in NARROW_FLOATS},
    "f32": np.dtype("f4"),
    "tf32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "pred": np.dtype(bool),
}
TYPES = {*NUMPY, *(f"{kind}x2" for kind in (*NARROW_FLOATS, "s16", "u16"))}


def element_of(kind):
    return kind.removesuffix("x2")


def size_of(kind):
    return NUMPY[element_of(kind)].itemsize * (2 if kind.endswith("x2") else 1)


def bits_dtype(kind):
    """How a register of this type is stored."""
    return np.dtype(bool if kind == "pred" else f"u{size_of(kind)}")


def decode(bits, kind):
    """The values of elements of this type. Bits that are twice as wide give twice as many, the low half first."""
    if kind == "tf32":
        return (bits.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    elements = bits.view(NUMPY[kind])
    return VALUES[kind].take(elements) if kind in NARROW_FLOATS else elements


def encode(values, kind, rounding="rn"):
    """The bits of floats of this type, rounded once: to nearest, toward zero ("rz"), down ("rm") or up ("rp")."""
    if kind in ("e4m3", "e5m2"):
        return to_fp8(values, kind)
    if kind == "bf16":
        bits = to_bf16(values)
    else:
        bits = values.astype(np.float16 if kind == "f16" else NUMPY[kind], copy=False).view(bits_dtype(kind))
    if rounding == "rn":
        return bits
    nearest = decode(bits, kind)
    inward = {"rz": True, "rm": values > 0, "rp": values < 0}[rounding]
    too_far = inward & (abs(nearest) > abs(values))
    too_near = np.logical_not(inward) & (abs(nearest) < abs(values))
    return bits - too_far + too_near


def flush_subnormals(values):
    return np.where(abs(values) < 2.0**-126, values * 0, values)
