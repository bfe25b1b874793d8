import dataclasses
from types import SimpleNamespace

import pytest

from tests.programs.regions import product
from torch_mma_backend.errors import OptionError
from torch_mma_backend.ir import codec
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.runtime import tuning
from torch_mma_backend.runtime.spec import Chip, Spec
from torch_mma_backend.targets import SIBLINGS, TARGETS, from_device, lookup

MIB = 1 << 20


def device(name, isa, capability, units, l2, megahertz=None):
    """`megahertz` has the clock, the memory's clock, and then the bus width in bits."""
    major, minor = divmod(capability, 10)
    found = SimpleNamespace(
        name=name, gcnArchName=isa, major=major, minor=minor, multi_processor_count=units, L2_cache_size=l2
    )
    if megahertz:
        core, memory, found.memory_bus_width = megahertz
        found.clock_rate = 1000 * core
        found.memory_clock_rate = 1000 * memory
    return found


def test_the_twelve_targets():
    amd = "gfx908 gfx90a gfx942 gfx950 gfx1100 gfx1201"
    assert " ".join(TARGETS) == f"{amd} sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"


@pytest.mark.parametrize(
    ("given", "name", "like"),
    [
        ("GFX90A", "gfx90a", "gfx90a"),
        ("gfx942:sramecc+:xnack-", "gfx942", "gfx942"),
        ("gfx1101", "gfx1101", "gfx1100"),
        ("sm_90a", "sm_90", "sm_90"),
        ("SM_121", "sm_121", "sm_120"),
    ],
)
def test_lookup(given, name, like):
    assert (lookup(given).name, lookup(given).arch) == (name, TARGETS[like].arch)


@pytest.mark.parametrize("name", ["sm_75", "sm_130", "gfx906", "gfx90c", "gfx1250", "", None])
def test_an_unknown_name_is_an_error(name):
    with pytest.raises(OptionError, match=r"Unknown target .* Did you mean"):
        lookup(name)


def test_a_device_reports_its_own_memory():
    h200 = device("NVIDIA H200", "NVIDIA H200", 90, 132, 50 * MIB)
    assert from_device(h200).memory_bytes == 80 * 1024 * MIB
    h200.total_memory = 140 * 1024 * MIB
    assert from_device(h200).memory_bytes == h200.total_memory


def test_a_cuda_device_is_known_by_its_capability():
    target = from_device(device("NVIDIA H100 PCIe", "NVIDIA H100 PCIe", 90, 114, 50 * MIB))
    assert (target.name, target.chip, target.units, target.xcds) == ("sm_90", "NVIDIA H100 PCIe", 114, 1)
    assert target.peak(DType.F16) == pytest.approx(989e12 * 114 / 132)


def test_a_rocm_device_is_known_by_its_isa_and_not_its_capability():
    assert from_device(device("MI210", "gfx90a:sramecc+:xnack-", 90, 104, 8 * MIB)).name == "gfx90a"
    assert from_device(device("MI50", "gfx906:sramecc+:xnack-", 90, 60, 4 * MIB)) is None
    assert from_device(device("Tesla T4", "Tesla T4", 75, 40, 4 * MIB)) is None


@pytest.mark.parametrize(("units", "xcds"), [(304, 8), (228, 6), (38, 1)])
def test_the_xcds_of_an_mi300(units, xcds):
    target = from_device(device("MI300", "gfx942:sramecc+:xnack-", 94, units, 4 * MIB))
    assert (target.units, target.xcds, target.l2_bytes) == (units, xcds, xcds * 4 * MIB)


def test_rdna_reports_pairs_of_compute_units():
    assert from_device(device("Radeon RX 7900 XTX", "gfx1100", 110, 48, 6 * MIB)).units == 96


def test_a_detected_target_can_be_rebuilt_from_its_sizes():
    target = from_device(device("NVIDIA GB10", "NVIDIA GB10", 121, 40, 20 * MIB))
    sizes = {key: getattr(target, key) for key in ("units", "xcds", "l2_bytes", "chip")}
    assert {dataclasses.replace(lookup(target.name), **sizes)} == {target}


def test_peaks():
    assert all(t.peak(dtype) > 0 for t in (TARGETS | SIBLINGS).values() for dtype in DType)
    h100 = TARGETS["sm_90"]
    mi300 = TARGETS["gfx942"]
    assert h100.peak(DType.E4M3) == pytest.approx(1979e12)
    assert h100.peak(DType.F32) == h100.vector_peak < h100.peak(DType.TF32)
    assert mi300.peak(DType.E4M3) == mi300.peak(DType.F16) < mi300.peak(DType.E4M3FNUZ)


@pytest.mark.parametrize(
    ("name", "isa", "units", "xcds", "share"),
    [
        ("AMD Instinct MI355X", "gfx950", 256, 8, 1),
        ("AMD Instinct MI350X", "gfx950", 128, 4, 1 / 2),
        ("AMD Instinct MI355X", "gfx950", 32, 1, 1 / 8),
        ("AMD Instinct MI308X", "gfx942", 80, 4, 1),
        ("AMD Instinct MI308X", "gfx942", 40, 2, 1 / 2),
        ("AMD Instinct MI308X", "gfx942", 20, 1, 1 / 4),
        ("", "gfx942", 80, 4, 1),
        ("AMD Radeon Graphics", "gfx942", 228, 6, 1),
        ("AMD Instinct MI300A", "gfx942", 76, 2, 1 / 3),
        ("AMD Instinct MI300X", "gfx942", 76, 2, 1 / 4),
        ("AMD Instinct MI325X", "gfx942", 38, 1, 1 / 8),
    ],
)
def test_xcds_and_their_share_of_the_bandwidth(name, isa, units, xcds, share):
    target = from_device(device(name, isa, 94, units, 4 * MIB))
    assert (target.xcds, target.l2_bytes) == (xcds, xcds * 4 * MIB)
    assert target.bandwidth == pytest.approx(TARGETS[isa].bandwidth * share)


@pytest.mark.parametrize(
    ("name", "isa", "units", "clocks", "teraflops", "terabytes"),
    [
        ("NVIDIA H100 80GB HBM3", 90, 132, (1980, 2619, 5120), 989, 3.35),
        ("NVIDIA H100 PCIe", 90, 114, (1755, 1593, 5120), 756, 2.0),
        ("NVIDIA H200", 90, 132, (1980, 3201, 6016), 989, 4.8),
        ("NVIDIA H20", 90, 78, (1980, 2619, 6144), 148, 4.0),
        ("NVIDIA H20-3e", 90, 78, (1980, 3201, 6016), 148, 4.8),
        ("NVIDIA L4", 89, 58, (2040, 6251, 192), 121, 0.30),
        ("NVIDIA L40S", 89, 142, (2520, 9001, 384), 362, 0.864),
        ("NVIDIA A10", 86, 72, (1695, 6251, 384), 125, 0.6),
        ("NVIDIA A100-SXM4-40GB", 80, 108, (1410, 1215, 5120), 312, 1.555),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 80, 14, (1410, 1215, 640), 312 * 14 / 108, 1.555 / 8),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 90, 60, (1980, 2619, 5120), 989 * 60 / 132, 3.35 / 2),
        ("NVIDIA H100 80GB HBM3 MIG 2g.20gb", 90, 32, (0, 0, 0), 989 * 32 / 132, 3.35 / 4),
        ("NVIDIA GB10", 121, 48, (2520, 8533, 256), 125, 0.273),
        ("AMD Instinct MI210", "gfx90a", 104, (1700, 1600, 4096), 181, 1.64),
        ("AMD Instinct MI300X", "gfx942", 304, (2100, 1300, 8192), 1307, 5.3),
        ("AMD Instinct MI300X", "gfx942", 304, (2100, 2600, 8192), 1307, 5.3),
        ("AMD Instinct MI300X", "gfx942", 38, (2100, 1300, 8192), 1307 / 8, 5.3 / 8),
        ("AMD Instinct MI325X", "gfx942", 304, (2100, 1500, 8192), 1307, 6.0),
        ("AMD Instinct MI350X", "gfx950", 256, (2200, 2000, 8192), 2300, 8.0),
        ("Radeon RX 7900 XT", "gfx1100", 42, (2400, 1249, 320), 103, 0.8),
    ],
)
def test_rates_follow_the_device_and_reach_another_process(name, isa, units, clocks, teraflops, terabytes):
    isa, capability = (name, isa) if isinstance(isa, int) else (isa, 94)
    target = from_device(device(name, isa, capability, units, 0, clocks))
    assert target.peak(DType.F16) == pytest.approx(teraflops * 1e12, rel=0.03)
    assert target.bandwidth == pytest.approx(terabytes * 1e12, rel=0.03)
    assert codec.loads(Spec, codec.dumps(Spec(product(8, 64, 64), Chip.of(target)))).target == target


def test_zeros_keep_the_nominal_rates_and_clocks_are_no_part_of_a_tuning_key():
    silent, slow = (
        from_device(device("H100 SXM", "", 90, 132, 0, reading)) for reading in ((0, 0, 0), (990, 1000, 5120))
    )
    assert silent == TARGETS["sm_90"]
    assert slow.vector_peak == pytest.approx(silent.vector_peak / 2)
    spec = Spec(product(8, 64, 64), Chip.of(slow))
    assert tuning.key_of(spec, spec.plan.variants[0]).chip == "H100 SXM (sm_90, 132 units)"
