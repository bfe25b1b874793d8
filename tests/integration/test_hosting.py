"""`enable` and `inductor_options`: our passes in compilations that someone else starts."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache

import torch_mma_backend as mma
from tests.support import AMD, DEVICE, GPU, NVIDIA, assert_same, compiled, launches, options_for, rand, regions
from torch_mma_backend.compat import inductor

pytestmark = [pytest.mark.numeric, pytest.mark.seam]
OPTIONS = options_for(AMD)


def product(a, b):
    """Plain Inductor needs no C++ compiler for this."""
    return a @ b


def ours(fn, *args):
    """Our launches in one call, which must equal eager."""
    with launches() as kernels:
        assert_same(fn(*args), product(*args))
    return regions(kernels)


@pytest.fixture
def operands():
    return rand(4, 16), rand(16, 8)


class Counted(CustomGraphPass):
    def __init__(self):
        self.saw_matmul = []

    def __call__(self, graph):
        self.saw_matmul.append(bool(graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)))

    def uuid(self):
        return None  # so that no cache skips it


def test_one_compiled_function_follows_enable_and_its_undoing(operands):
    fn = torch.compile(product)
    for _ in range(2):  # the second time, each finds its own entry in the caches
        assert not ours(fn, *operands)
        with mma.enable(OPTIONS):
            assert len(ours(fn, *operands)) == 1
    assert not ours(fn, *operands)
    assert len(mma.what_ran().to_dict()["matmuls"]) == 1
    torch.compiler.reset()
    assert not mma.what_ran().to_dict()["matmuls"]


def test_enable_reaches_other_threads_and_names_that_were_imported_before(operands):
    direct = torch.compile(lambda a, b: a @ b, backend=lambda gm, inputs: compile_fx(gm, inputs))
    enabled = mma.enable(OPTIONS)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(ours, torch.compile(product), *operands).result()
        assert ours(direct, *operands)
    finally:
        enabled.disable()
    enabled.disable()
    assert not ours(direct, *operands)


def test_enable_survives_another_thread_that_disables(operands):
    """The disabling thread is held just before it gives Inductor its own function back."""
    rebind = inductor._rebind
    is_leaving = Event()
    has_entered = Event()

    def held(old, new):
        if new is inductor._compile_fx:
            is_leaving.set()
            has_entered.wait(0.5)
        rebind(old, new)

    first = mma.enable(options_for(AMD))
    with ThreadPoolExecutor(1) as thread, mock.patch.object(inductor, "_rebind", held):
        thread.submit(first.disable)
        is_leaving.wait()
        second = mma.enable(options_for(AMD))
        has_entered.set()
    with second:
        assert ours(torch.compile(product), *operands)


def test_enable_keeps_the_matmuls_that_inductor_would_decompose():
    a = rand(8, 16)
    v = rand(16)
    with mma.enable(OPTIONS):
        assert ours(torch.compile(product), a, v)


def test_a_backward_that_compiles_after_the_block_keeps_our_passes(operands):
    a, b = (tensor.requires_grad_() for tensor in operands)
    with fresh_cache():
        with mma.enable(OPTIONS):
            result = torch.compile(product)(a, b)
        with launches() as kernels:
            got = torch.autograd.grad(result, (a, b), seed := rand(4, 8))
    assert len(regions(kernels)) == 2
    assert_same(got, torch.autograd.grad(a @ b, (a, b), seed))


@pytest.mark.parametrize("hook", ["joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass"])
def test_the_hosts_own_passes_run_once_and_before_ours(hook, operands):
    theirs = Counted()
    with mma.enable(OPTIONS):
        assert ours(torch.compile(product, options={hook: theirs}), *operands)
    with mma.enable(OPTIONS), config.patch({hook: theirs}):
        assert ours(torch.compile(product), *operands)
    with config.patch({hook: theirs}):
        assert ours(torch.compile(product, options=mma.inductor_options(OPTIONS)), *operands)
    assert ours(torch.compile(product, options=mma.inductor_options(OPTIONS | {hook: theirs})), *operands)
    assert theirs.saw_matmul == [True] * 4


@pytest.mark.skipif(bool(GPU), reason="it needs two targets")
def test_the_most_specific_options_win(operands):
    def target(fn):
        (kernel,) = ours(fn, *operands)
        return kernel.context.target.name

    other = options_for(NVIDIA)
    with mma.enable(OPTIONS):
        assert target(compiled(product, NVIDIA)) == NVIDIA
        assert target(torch.compile(product, options=mma.inductor_options(other))) == NVIDIA
        with mma.enable(other):
            assert target(torch.compile(product)) == NVIDIA
        assert target(torch.compile(product)) == AMD
    with config.patch(mma.inductor_options(OPTIONS)):
        assert target(compiled(product, NVIDIA)) == NVIDIA


def test_the_options_can_be_copied_and_find_their_own_cache_entries(operands):
    options = mma.inductor_options(OPTIONS)
    with fresh_cache():
        counters.clear()
        for given in options, {}, copy.deepcopy(options), {}, pickle.loads(pickle.dumps(options)):
            torch.compiler.reset()
            assert len(ours(torch.compile(product, options=given), *operands)) == bool(given)
    assert (counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]) == (2, 3)
    assert len(mma.what_ran().to_dict()["matmuls"]) == 1


def test_the_key_follows_a_precision_switch_that_is_set_later():
    ours = mma.inductor_options(OPTIONS)["post_grad_custom_pre_pass"]
    before = ours.uuid()
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert ours.uuid() != before
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("freezing", [False, True])
def test_the_options_find_the_weights_from_inside_inductor(freezing):
    model = nn.Linear(64, 64, bias=False).to(DEVICE).half()
    x = rand(4, 64).half()
    options = mma.inductor_options(options_for(AMD, data_tiling="weights"))
    with torch.no_grad(), config.patch(freezing=freezing):
        assert_same(torch.compile(model, options=options)(x), model(x))
    assert list(mma.what_ran().to_dict()["matmuls"][0]["encodings"]) == ["rhs"]


@pytest.mark.slow
def test_under_a_cpp_wrapper_we_stand_down_with_one_warning(operands):
    options = {"cpp_wrapper": True}

    def under_enable():
        with mma.enable(OPTIONS):
            return [ours(torch.compile(product, options=options), *operands) for _ in range(2)]

    def by_options():
        return [ours(torch.compile(product, options=mma.inductor_options(OPTIONS | options)), *operands)]

    for run in under_enable, by_options, by_options:  # the last is a cache hit
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert not any(run())
        assert len([warning for warning in seen if "can't call our launcher" in str(warning.message)]) == 1


@pytest.mark.parametrize("function", [mma.enable, mma.inductor_options])
def test_a_mistake_shows_at_once_and_changes_nothing(function, operands):
    with pytest.raises(mma.OptionError, match=r"mma\.coverage"):
        function(OPTIONS | {"mma.coverge": "all"})
    assert not ours(torch.compile(product), *operands)
