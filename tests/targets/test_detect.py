import dataclasses
from types import SimpleNamespace

import pytest

from torch_mma_backend.errors import OptionError
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets import SIBLINGS, TARGETS, from_device, lookup

MIB = 1 << 20


def device(name, isa, capability, units, l2):
    major, minor = divmod(capability, 10)
    return SimpleNamespace(
        name=name, gcnArchName=isa, major=major, minor=minor, multi_processor_count=units, L2_cache_size=l2
    )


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


def test_a_cuda_device_is_known_by_its_capability():
    target = from_device(device("NVIDIA H100 PCIe", "NVIDIA H100 PCIe", 90, 114, 50 * MIB))
    assert (target.name, target.chip, target.units, target.dies) == ("sm_90", "NVIDIA H100 PCIe", 114, 1)
    assert target.peak(DType.F16) == pytest.approx(989e12 * 114 / 132)


def test_a_rocm_device_is_known_by_its_isa_and_not_its_capability():
    assert from_device(device("MI210", "gfx90a:sramecc+:xnack-", 90, 104, 8 * MIB)).name == "gfx90a"
    assert from_device(device("MI50", "gfx906:sramecc+:xnack-", 90, 60, 4 * MIB)) is None
    assert from_device(device("Tesla T4", "Tesla T4", 75, 40, 4 * MIB)) is None


@pytest.mark.parametrize(("units", "dies"), [(304, 8), (228, 6), (38, 1)])
def test_the_dies_of_an_mi300(units, dies):
    target = from_device(device("MI300", "gfx942:sramecc+:xnack-", 94, units, 4 * MIB))
    assert (target.units, target.dies, target.l2_bytes) == (units, dies, dies * 4 * MIB)


def test_rdna_reports_pairs_of_compute_units():
    assert from_device(device("Radeon RX 7900 XTX", "gfx1100", 110, 48, 6 * MIB)).units == 96


def test_a_detected_target_can_be_rebuilt_from_its_sizes():
    target = from_device(device("NVIDIA GB10", "NVIDIA GB10", 121, 40, 20 * MIB))
    sizes = {key: getattr(target, key) for key in ("units", "dies", "l2_bytes", "chip")}
    assert {dataclasses.replace(lookup(target.name), **sizes)} == {target}


def test_peaks():
    assert all(t.peak(dtype) > 0 for t in (TARGETS | SIBLINGS).values() for dtype in DType)
    h100, mi300 = TARGETS["sm_90"], TARGETS["gfx942"]
    assert h100.peak(DType.E4M3) == pytest.approx(1979e12)
    assert h100.peak(DType.F32) == h100.vector_peak < h100.peak(DType.TF32)
    assert mi300.peak(DType.E4M3) == mi300.peak(DType.F16) < mi300.peak(DType.E4M3FNUZ)
