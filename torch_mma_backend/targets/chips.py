"""Chips: an architecture, and how much of it there is.

The figures are nominal, and only rank plans. On a real device, the sizes and clocks that it reports replace them.
"""

from dataclasses import dataclass, field

from torch_mma_backend.ir import DType
from torch_mma_backend.targets import architecture as archs
from torch_mma_backend.targets.architecture import Architecture

MIB = 1 << 20
GIB = 1 << 30
TERA = 1e12


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # what Triton compiles for
    arch: Architecture = field(repr=False)
    chip: str
    units: int  # SMs or CUs
    xcds: int = 1  # XCDs, each with its own L2
    l2_bytes: int  # of all XCDs together
    memory_bytes: int = field(compare=False)  # only the passes ask, so it tells no two plans apart
    bandwidth: float  # bytes per second
    megahertz: float  # the clock that the device reports at these rates
    # FLOP/s of one unit, so that peaks follow the number of units.
    unit_rates: tuple[tuple[DType, float], ...] = field(repr=False, hash=False)
    unit_vector_rate: float = field(repr=False, hash=False)
    triton: tuple[int, ...] = field(default=(3, 6), repr=False)  # the version that code is written for, or any later

    @property
    def vector_peak(self) -> float:
        """Return the f32 FLOP/s without matrix cores."""
        return self.units * self.unit_vector_rate

    @property
    def unit_l2_rate(self) -> float:
        """Return the bytes per second that one unit reads from L2."""
        return self.arch.l2_bytes_per_clock * self.megahertz * 1e6

    def peak(self, dtype: DType) -> float:
        """Return the dense FLOP/s for inputs of this type: on matrix cores if they take it, else the vector rate.

        An fp8 type that Triton widens runs at the rate of f16, and tf32 is never slower than f32.
        """
        rates = dict(self.unit_rates)
        if dtype in rates:
            return self.units * rates[dtype]
        if dtype in self.arch.widened_fp8:
            return self.peak(DType.F16)
        return self.peak(DType.F32) if dtype is DType.TF32 else self.vector_peak


def rate_name(dtype: DType) -> str:
    """Return the name of a type's rate. Floats of 8 bits or fewer share one."""
    return "fp8" if dtype.is_float and dtype.bits <= 8 else dtype.short


def _chip(
    name: str,
    arch: Architecture,
    chip: str,
    units: int,
    l2_mib: float,
    memory_gib: int,
    terabytes: float,
    vector: float,
    megahertz: float,
    xcds: int = 1,
    **teraflops: float,
) -> Target:
    """Make a target. `teraflops` has the chip's dense rates: f16 (and bf16, unless given), fp8, i8, tf32, f32, f64."""
    teraflops.setdefault("bf16", teraflops["f16"])
    dtypes = dict.fromkeys([*(intrinsic.a for intrinsic in arch.intrinsics), DType.F64])
    return Target(
        name=name,
        arch=arch,
        chip=chip,
        units=units,
        xcds=xcds,
        l2_bytes=int(l2_mib * MIB),
        memory_bytes=memory_gib * GIB,
        bandwidth=terabytes * TERA,
        megahertz=megahertz,
        unit_rates=tuple((dtype, teraflops[rate_name(dtype)] * TERA / units) for dtype in dtypes),
        unit_vector_rate=vector * TERA / units,
    )


# fmt: off
_MAIN = (
    # name, architecture, chip, units, L2 MiB, memory GiB, TB/s, vector TFLOP/s, MHz
    _chip("gfx908", archs.CDNA1, "MI100", 120, 8, 32, 1.23, 23.1, 1502,
          f16=184.6, bf16=92.3, i8=184.6, f32=46.1, f64=11.5),
    _chip("gfx90a", archs.CDNA2, "MI250X (one die)", 110, 8, 64, 1.6, 23.9, 1700,
          f16=191.5, i8=191.5, f32=47.9, f64=47.9),
    _chip("gfx942", archs.CDNA3, "MI300X", 304, 32, 192, 5.3, 163.4, 2100, xcds=8,
          f16=1307, fp8=2615, i8=2615, tf32=653.7, f32=163.4, f64=163.4),
    _chip("gfx950", archs.CDNA4, "MI355X", 256, 32, 288, 8.0, 157.3, 2400, xcds=8,
          f16=2500, fp8=5000, i8=5000, f32=157.3, f64=78.6),
    _chip("gfx1100", archs.RDNA3, "RX 7900 XTX", 96, 6, 24, 0.96, 61.4, 2500,
          f16=123, i8=123, f64=0.96),
    _chip("gfx1201", archs.RDNA4, "RX 9070 XT", 64, 8, 16, 0.64, 48.7, 2970,
          f16=195, fp8=389, i8=389, f64=0.76),
    _chip("sm_80", archs.AMPERE, "A100 80GB", 108, 40, 80, 2.04, 19.5, 1410,
          f16=312, i8=624, tf32=156, f64=19.5),
    _chip("sm_86", archs.AMPERE_RTX, "RTX 3090", 82, 6, 24, 0.936, 35.6, 1695,
          f16=71, i8=284, tf32=35.6, f64=0.56),
    _chip("sm_89", archs.ADA, "RTX 4090", 128, 72, 24, 1.01, 82.6, 2520,
          f16=165, fp8=330, i8=661, tf32=82.6, f64=1.29),
    _chip("sm_90", archs.HOPPER, "H100 SXM", 132, 50, 80, 3.35, 67, 1980,
          f16=989, fp8=1979, i8=1979, tf32=495, f64=67),
    _chip("sm_100", archs.BLACKWELL, "B200", 148, 126, 180, 7.7, 75, 1965,
          f16=2250, fp8=4500, i8=4500, tf32=1125, f64=37),
    _chip("sm_120", archs.BLACKWELL_RTX, "RTX 5090", 170, 96, 32, 1.79, 104.8, 2407,
          f16=209.5, fp8=419, i8=838, tf32=104.8, f64=1.64),
)
_SIBLINGS = (
    _chip("gfx1101", archs.RDNA3, "RX 7800 XT", 60, 4, 16, 0.624, 37.3, 2430,
          f16=74.6, i8=74.6, f64=0.58),
    _chip("gfx1102", archs.RDNA3_SMALL, "RX 7600", 32, 2, 8, 0.288, 21.7, 2655,
          f16=43.5, i8=43.5, f64=0.34),
    _chip("gfx1103", archs.RDNA3_SMALL, "Radeon 780M", 12, 2, 16, 0.09, 8.3, 2700,
          f16=16.6, i8=16.6, f64=0.13),
    _chip("gfx1150", archs.RDNA3_SMALL, "Radeon 890M", 16, 2, 16, 0.12, 11.9, 2900,
          f16=23.8, i8=23.8, f64=0.19),
    _chip("gfx1151", archs.RDNA3, "Radeon 8060S", 40, 2, 96, 0.256, 29.7, 2900,
          f16=59.4, i8=59.4, f64=0.46),
    _chip("gfx1200", archs.RDNA4, "RX 9060 XT", 32, 4, 16, 0.32, 25.6, 3130,
          f16=103, fp8=205, i8=205, f64=0.4),
    _chip("sm_103", archs.BLACKWELL_ULTRA, "B300", 148, 126, 288, 7.7, 75, 2032,
          f16=2250, fp8=4500, i8=150, tf32=1125, f64=1.2),
    _chip("sm_121", archs.BLACKWELL_RTX, "GB10", 48, 24, 128, 0.273, 31, 2520,
          f16=125, fp8=250, i8=250, tf32=62, f64=0.48),
)
# fmt: on

TARGETS: dict[str, Target] = {target.name: target for target in _MAIN}
SIBLINGS: dict[str, Target] = {target.name: target for target in _SIBLINGS}

# Products whose matrix cores differ from their target's: a pattern for the device's name, and factors on the rates.
_FULL_RATE = dict.fromkeys(("f16", "bf16", "fp8", "tf32"), 2.0)  # GeForce sums in f32 at half rate, and these don't
RATE_FACTORS: tuple[tuple[str, dict[str, float]], ...] = (
    (r"\bH20\b", dict.fromkeys(("f16", "bf16", "fp8", "i8", "tf32"), 148 / (989 * 78 / 132)) | {"f64": 1 / 40}),
    (r"\bH800\b", {"f64": 1 / 64}),
    (r"\b(A2|A10|A16|A40|L4|L40S|RTX A\d+|RTX \d+ .*Ada|RTX PRO \d+)\b", _FULL_RATE),
    (r"\b(L40|L20)\b", {"i8": 0.5}),
)

# Products that are built of XCDs: a part of the name, the CUs and the XCDs. The commonest comes first.
PACKAGES = {
    "gfx942": (("MI300X", 304, 8), ("MI300A", 228, 6), ("MI308X", 80, 4), ("MI308X", 64, 4)),
    "gfx950": (("MI355X", 256, 8),),
}

# Transfers on a pin in each cycle of the reported memory clock. CUDA reports half the data rate. HIP reports the
# controller's clock: a half for HBM2, a quarter for HBM3, a sixteenth for GDDR6. An APU's clock says too little.
TRANSFERS = {
    **{name: 2 for name in TARGETS | SIBLINGS if name.startswith("sm_") and name != "sm_121"},
    **dict.fromkeys(("gfx908", "gfx90a"), 2),
    **dict.fromkeys(("gfx942", "gfx950"), 4),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1200", "gfx1201"), 16),
}
