import itertools
from collections import Counter

import pytest

from tests.harness import reference
from tests.harness.lanes import coordinates
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets import TARGETS, Axis, LaneLayout, intrinsics

AMD_TARGETS = {"cdna1": "gfx908", "cdna2": "gfx90a", "cdna3": "gfx942", "rdna3": "gfx1100", "rdna4": "gfx1201"}
IREE_TARGETS = {
    "MFMA": ("gfx90a", "gfx942", "gfx950"),
    "WMMAR3": ("gfx1100",),
    "WMMAR4": ("gfx1201",),
    "NV": ("sm_89",),
}


def held(bases, lane):
    """Decode the reference's form: each set bit of the lane and of the slot adds a vector."""
    vectors = bases["lane"] + bases["slot"]
    result = []
    for slot in range(2 ** len(bases["slot"])):
        index = slot << len(bases["lane"]) | lane
        chosen = [vector for bit, vector in enumerate(vectors) if index >> bit & 1]
        row, column, *block = (sum(vector[axis] for vector in chosen) for axis in range(len(vectors[0])))
        result.append((*block, row, column))
    return result


def agrees(layout, bases):
    return all(coordinates(layout, lane) == held(bases, lane) for lane in range(layout.lanes))


@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_layouts_match_amds_calculator(arch):
    table = reference.load("lane_layouts.json")
    target = TARGETS[AMD_TARGETS[arch]]
    rows = {r["name"]: r for r in table["amd"] if r["arch"] == arch and r["wave"] == target.arch.warp_size}
    assert {i.name for i in target.arch.intrinsics} == {name for name in rows if not name.endswith("iu4")}
    for intrinsic in target.arch.intrinsics:
        row = rows[intrinsic.name]
        assert (list(intrinsic.shape), intrinsic.blocks) == (row["mnk"], row["blocks"])
        # RDNA4's 16-bit inputs follow IREE's numbering of K, which the next test checks.
        renumbered = "AB" if arch == "rdna4" and intrinsic.a.bits == 16 else ""
        for operand, layout in zip("ABC", intrinsic.layouts, strict=True):
            assert agrees(layout, table["layouts"][row[operand]]) != (operand in renumbered), intrinsic


def test_layouts_match_irees():
    table = reference.load("lane_layouts.json")
    for row in table["iree"]:
        prefix = row["name"].split("_")[0]
        if prefix == "WMMA":  # gfx1250, which is not a target
            continue
        signature = tuple(row["mnk"]), tuple(reference.IREE_TYPES[name] for name in row["types"]), 1
        found = [i for t in IREE_TARGETS[prefix] for i in intrinsics(t) if (i.shape, i.types, i.blocks) == signature]
        assert found, row["name"]
        for intrinsic in found:
            for operand, layout in zip("ABC", intrinsic.layouts, strict=True):
                nested = layout.outer, layout.thread, layout.strides, layout.element
                assert list(map(list, nested)) == row["nested"][operand], row["name"]
                assert agrees(layout, table["layouts"][row[operand]]), row["name"]


def test_every_element_is_held_by_as_many_lanes_as_the_replication():
    layouts = {x for t in TARGETS.values() for i in t.arch.intrinsics if i.layouts for x in i.layouts}
    for layout in layouts:
        counts = Counter(place for lane in range(layout.lanes) for place in coordinates(layout, lane))
        assert counts == dict.fromkeys(itertools.product(*map(range, layout.shape)), layout.replication)


def test_only_rdna3_replicates():
    rdna3, rdna4 = (intrinsics(target)[0].layouts for target in ("gfx1100", "gfx1201"))
    assert [layout.replication for layout in rdna3] == [2, 2, 1]
    assert [layout.replication for layout in rdna4] == [1, 1, 1]
    assert coordinates(rdna3.a, 3) == coordinates(rdna3.a, 19) == [(3, k) for k in range(16)]


def test_tf32_and_f64_fragments_of_mma_sync():
    by_type = {i.a: i.layouts for i in intrinsics("sm_80")}
    assert coordinates(by_type[DType.TF32].a, 5) == [(1, 1), (1, 5), (9, 1), (9, 5)]
    assert coordinates(by_type[DType.TF32].b, 5) == [(1, 1), (5, 1)]
    assert [coordinates(layout, 6) for layout in by_type[DType.F64]] == [[(1, 2)], [(2, 1)], [(1, 4), (1, 5)]]


@pytest.mark.parametrize("strides", [(1, 8), (1, 0), (1, 32)])
def test_lanes_that_overlap_or_run_out_are_refused(strides):
    with pytest.raises(ValueError, match=r"overlap|does not fit"):
        LaneLayout(64, (Axis(thread=16, stride=strides[0]), Axis(thread=4, stride=strides[1])))
