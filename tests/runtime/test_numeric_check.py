"""The numeric check catches a broken kernel of every family, and none serves before it has passed."""

import gc
import warnings
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.programs.back_to_back import at_any_size
from tests.support import AMD, DEVICE, GPU, NVIDIA, assert_same, compiled, forget_kernels, launches, rand, whole
from torch_mma_backend.runtime import loader, numeric_check, passed, tuning
from torch_mma_backend.runtime.check import choices
from torch_mma_backend.runtime.module import LoadedModule
from torch_mma_backend.runtime.numeric_check import NumericCheck
from torch_mma_backend.runtime.oracle import Oracle
from torch_mma_backend.runtime.scratch import Scratch
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.targets import lookup
from torch_mma_backend.testing import autotuning
from torch_mma_backend.tools.gpu_check.cases import CASES, FAMILIES
from torch_mma_backend.tools.gpu_check.judge import options_of, torch_settings
from torch_mma_backend.tools.workloads.program import NotOnTarget

pytestmark = [
    pytest.mark.numeric,
    pytest.mark.no_twin("it autotunes by itself"),
    pytest.mark.filterwarnings("ignore:An mma kernel failed its check"),
]
BF16 = {"dtype": torch.bfloat16}
QUICK = {"int4-weights.decode"}


def zeros(written):
    return torch.zeros_like(written)


def one_wrong_tile(written):
    """Sixteen elements in the middle are those of the next tile."""
    middle = len(written) // 2
    return torch.cat([written[:middle], written[middle : middle + 32].roll(16), written[middle + 32 :]])


def a_wrong_scale(written):
    return (written * 1.125).to(written.dtype)


def spoiling(launch, spoil, position):
    """A launch that changes what it has written to one output, and nothing else."""

    def broken(*args):
        before = args[position].clone()
        launch(*args)
        is_written = args[position] != before
        args[position][is_written] = spoil(args[position][is_written])

    return broken


def marks(case):
    return (
        pytest.mark.seam
        if case.name in QUICK
        else pytest.mark.slow
        if case.name in FAMILIES.values()
        else pytest.mark.full
    )


@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("case", [pytest.param(case, id=case.name, marks=marks(case)) for case in CASES])
def test_a_kernel_that_is_broken_on_purpose_is_caught(case):
    target = lookup((NVIDIA, AMD)[CASES.index(case) % 2])
    try:
        call = case.programs(target, DEVICE, reduced=not GPU)[0]
    except NotOnTarget as reason:
        pytest.skip(str(reason))
    checks = {}
    fault = NumericCheck.fault

    def spy(check, schedule):
        checks[check] = schedule
        return fault(check, schedule)

    with autotuning(), torch_settings(case), at_any_size() if "chained" in case.reaches else nullcontext():
        with mock.patch.object(NumericCheck, "fault", spy):
            options = options_of(case, 0, target) | {"triton.cudagraphs": False}
            torch.compile(call.function, backend="mma", options=options)(*call.tensors)
        assert checks
        for sound, schedule in checks.items():
            assert sound.fault(schedule) is None
            region = sound.spec.region
            launch = numeric_check.build(sound.spec, sound.variant, schedule)
            for position in range(len(region.inputs), len(region.buffers)):
                for spoil in zeros, one_wrong_tile, a_wrong_scale:
                    with mock.patch.object(numeric_check, "build", return_value=spoiling(launch, spoil, position)):
                        found = NumericCheck(sound.spec, sound.variant, sound.args).fault(schedule)
                    assert region.buffers[position].name in (found or ""), (spoil.__name__, position)


@contextmanager
def breaking(spoil, when=lambda schedule, args: schedule != VENDOR):
    """Kernels of ours, of two inputs, are wrong. Yields the warnings."""
    original = LoadedModule.launch

    def launch(module, schedule):
        sound = original(module, schedule)
        return lambda *args: (spoiling(sound, spoil, 2) if when(schedule, args) else sound)(*args)

    with mock.patch.object(LoadedModule, "launch", launch), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield said
    assert not any("could not be" in str(warning.message) for warning in said)


def layer(x, w):
    return F.linear(x, w).relu()


def arguments():
    return whole(16, 64, **BF16), whole(32, 64, **BF16)


def served():
    (choice,) = choices.values()
    return choice


@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("how", ["timed", "deterministic", "batch_invariant", "one candidate", "from a tuning file"])
def test_a_wrong_kernel_never_serves(how, request):
    options = {"batch_invariant": {"batch_invariant": True}, "one candidate": {"candidate": 1}}.get(how, {})
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(how == "deterministic")
    run = compiled(layer, NVIDIA, coverage="auto", **options)
    args = arguments()
    with autotuning():
        if how == "from a tuning file":
            with mock.patch.object(passed, "add"):  # as on the machine that the file came from
                run(*args)
            assert tuning.read(tuning.default_path())
            loader.reopen()
        with breaking(one_wrong_tile) as said:
            assert_same(run(*args), layer(*args), exact=True)
    assert (served().schedule, served().checked) == (VENDOR, True)
    assert "its numbers are wrong" in str(said[0].message)


@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("is_sound", [True, False])
def test_the_scratch_tensors_are_freed_at_once(is_sound):
    run = compiled(layer, NVIDIA, coverage="auto")
    args = arguments()
    made = []
    init = Scratch.__init__
    run(*args)

    def spy(scratch, *rest):
        made.append(weakref.ref(scratch))
        init(scratch, *rest)

    gc.disable()
    try:
        with autotuning(), mock.patch.object(Scratch, "__init__", spy), nullcontext() if is_sound else breaking(zeros):
            run(*args)
            assert [scratch() for scratch in made] == [None]
    finally:
        gc.enable()


@pytest.mark.compilers(machine_code=False)
def test_if_the_vendors_path_is_wrong_too_torch_itself_serves():
    args = arguments()
    with autotuning(), breaking(zeros, when=lambda *_: True), launches() as kernels:
        assert_same(compiled(layer, NVIDIA, coverage="auto")(*args), layer(*args), exact=True)
    assert served().by_reference and not kernels


@pytest.mark.compilers(machine_code=False)
def test_a_pass_is_remembered_by_later_processes_and_a_failure_is_not():
    run = compiled(layer, NVIDIA, candidate=0)
    args = arguments()

    def checks_in_a_new_process():
        loader.reopen()
        passed._in_this_process.clear()
        with mock.patch.object(NumericCheck, "_judge", autospec=True, side_effect=NumericCheck._judge) as judging:
            run(*args)
            run(*args)
        return judging.call_count

    with autotuning():
        with breaking(zeros):
            assert checks_in_a_new_process() > 1
        assert [checks_in_a_new_process() for _ in range(2)] == [1, 0]
        assert served().checked
        assert not tuning.default_path().exists()


@pytest.mark.parametrize("warmed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_machine_code_for_a_later_misaligned_call_is_checked_too(warmed):
    def fn(w, columns):
        return (w @ columns).relu()

    forget_kernels()
    w = whole(32, 16, **BF16)
    aligned = whole(16, 32, **BF16)
    odd = whole(16, 19, **BF16)
    torch._dynamo.mark_dynamic(aligned, 1, min=17, max=32)
    run = compiled(fn, AMD, dynamic=None, candidate=0)
    with autotuning():
        run(w, aligned)
        launch = loader.module_for(*next(iter(choices)), served().schedule).launch(served().schedule)
        broken = spoiling(launch, zeros, 2)
        build = numeric_check.build
        with (
            mock.patch.object(numeric_check, "build", lambda *key: broken if build(*key) is launch else build(*key)),
            pytest.warns(UserWarning, match="failed its check"),
        ):
            first = served().schedule
            mma.warm_up() if warmed else run(w, odd)
        assert served().schedule != first
        assert_same(run(w, odd), fn(w, odd), exact=True)


@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(
    "epilogue",
    [torch.log, torch.sqrt, lambda y: (y - 3000).relu(), lambda y: y * 1e4, lambda y: (y > 0).to(y.dtype)],
    ids=["log", "sqrt", "zero but for the call's values", "overflows", "a step"],
)
def test_values_are_found_with_which_the_result_can_tell(epilogue):
    def fn(x, w):
        return epilogue(F.linear(x, w))

    size = 8 if epilogue(torch.tensor(64.0)) == 0 else 2**-4
    args = [(whole(rows, 64, low=1, high=2) * size).half() for rows in (16, 32)]
    with autotuning(), breaking(zeros):
        assert_same(compiled(fn, NVIDIA, coverage="auto")(*args), fn(*args))
    assert (served().schedule, served().checked) == (VENDOR, True)


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(
    "head",
    [
        lambda y: y.argmax(-1),
        lambda y: y.float().logsumexp(-1),
        lambda y: y.nan_to_num(),
        lambda y: F.silu(y).unflatten(1, (-1, 128)).abs().amax(-1),
    ],
    ids=["argmax", "logsumexp", "nan_to_num", "amax of silu"],
)
def test_each_output_tells_after_a_norm_whose_sums_are_not_exact(head):
    def fn(x, gain, w):
        return head(F.linear(F.rms_norm(x, (512,), gain, 1e-6), w))

    shares = []
    run = Oracle.run
    with autotuning(), mock.patch.object(Oracle, "run", lambda oracle: run(oracle) or shares.append(oracle.shares)):
        compiled(fn, NVIDIA, candidate=0)(rand(8, 512, **BF16), rand(512, **BF16), rand(640, 512, **BF16))
    assert len(shares) <= 2 and min(shares[-1]) > 0.4


@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("epilogue", [lambda y: (y - 1e6).relu(), lambda y: (-1 - y.abs()).sqrt()], ids=["0", "NaN"])
def test_it_refuses_to_judge_on_all_zeros_or_nan(epilogue):
    def fn(x, w):
        return epilogue(F.linear(x, w))

    args = arguments()
    with autotuning(mock.Mock(side_effect=AssertionError("it was timed"))), mock.patch.object(passed, "add") as passing:
        assert_same(compiled(fn, NVIDIA, coverage="auto")(*args), fn(*args))
        assert not tuning.default_path().exists()
    assert (served().schedule, served().checked, passing.called) == (VENDOR, False, False)
    assert "not checked: its results were all zero, NaN" in served().notes[-1]


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_what_a_warm_up_cannot_check_is_checked_at_its_first_call():
    def fn(x, w):
        return (F.linear(x, w) - 3000).relu()

    small, large, w = (whole(rows, 64, low=1, high=2, **BF16) * 8 for rows in (4, 200, 32))
    torch._dynamo.mark_dynamic(small, 0, min=2, max=256)
    run = compiled(fn, NVIDIA, dynamic=None, candidate=0)
    with autotuning():
        run(small, w)
        assert mma.warm_up() > 0
        with breaking(zeros) as said:
            assert_same(run(large, w), fn(large, w))
    assert said


@pytest.mark.compilers(machine_code=False)
def test_a_kernel_that_leaves_a_tile_unwritten_or_writes_beside_its_rows_is_caught():
    def into_the_cache(x, w, positions, cache):
        cache[positions] = F.linear(x, w)
        return F.linear(x, w).relu()

    def skips(launch, args):
        kept = [tensor[:1].clone() for tensor in args[3:]]
        launch(*args)
        for tensor, before in zip(args[3:], kept, strict=True):
            tensor[:1] = before

    def strays(launch, args):
        launch(*args)
        max(args[3:], key=len)[-1] = 0

    build = numeric_check.build
    args = *arguments(), torch.arange(16, device=DEVICE), rand(40, 32, **BF16)
    for broken in skips, strays:
        with (
            autotuning(),
            mock.patch.object(numeric_check, "build", lambda *key, b=broken: lambda *args: b(build(*key), args)),
        ):
            compiled(into_the_cache, NVIDIA, candidate=0)(*args)
        assert served().by_reference
