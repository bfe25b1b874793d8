"""`torch.compile(backend="mma")`: Inductor, with our passes patched in."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from .compat import dynamo, inductor, require_triton
from .errors import OptionError
from .options import KEYS, Options, split_options
from .passes import pipeline
from .passes.prepare.decompositions import keep_matmuls
from .passes.settings import Precision, Settings
from .runtime import history, loader
from .targets import Target, from_device, lookup

_HOW_TO_INTERPRET = 'To run kernels in Triton\'s interpreter, pass CPU tensors and options={"mma.target": ...}'


class Backend:
    """Found through the `torch_dynamo_backends` entry point."""

    __name__ = "mma"

    def __init__(self) -> None:
        self._noticed: set[str] = set()
        self._used_cuda_graphs = False

    def __call__(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours, theirs = split_options(options)
        patches = inductor.patches_for(mode, theirs, KEYS)
        self._used_cuda_graphs |= bool(inductor.setting(patches, "triton.cudagraphs"))
        targets, why_not = find_targets(gm, inputs, ours)
        if inductor.needs_native_wrapper(patches):
            targets, why_not = {}, inductor.NATIVE_WRAPPER
        if not targets:
            self._notice(f"The mma backend leaves this program to Inductor: {why_not}.")
            return inductor.compile_graph(gm, inputs, patches)
        return compile_with_passes(gm, inputs, ours, patches, targets, pipeline.remember)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self._noticed.clear()
        history.forget()
        loader.forget_warnings()
        if self._used_cuda_graphs:
            inductor.reset_cuda_graphs()

    def _notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            warnings.warn(message, stacklevel=2)


backend = Backend()


def register() -> None:
    """Make `backend="mma"` work from a checkout that is not installed, and so has no entry point."""
    if "mma" not in torch.compiler.list_backends():
        dynamo.register_backend(backend, name="mma")


def compile_with_passes(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    patches: Mapping[str, Any],
    targets: Mapping[torch.device, Target],
    record: pipeline.Record,
    **kwargs: Any,
) -> Any:
    require_triton()
    settings = Settings(
        options,
        tuple(targets.items()),
        Precision.current(),
        frozenset(i for i, each in enumerate(inputs) if inductor.is_static_input(each)),
        freezing=inductor.freezes(gm, patches),
        cuda_graphs=bool(inductor.setting(patches, "triton.cudagraphs")),
        max_autotune=any(inductor.setting(patches, name) for name in ("max_autotune", "max_autotune_gemm")),
        deterministic=torch.are_deterministic_algorithms_enabled() or inductor.setting(patches, "deterministic"),
    )
    passes: dict[str, inductor.GraphPass] = {
        "joint_custom_pre_pass": pipeline.before_joint,
        "joint_custom_post_pass": partial(pipeline.after_joint, settings=settings),
        "post_grad_custom_pre_pass": partial(pipeline.after_autograd, settings=settings, record=record),
    }
    chains = {
        name: inductor.Chain(inductor.setting(patches, name), each, settings.key) for name, each in passes.items()
    }
    # Our kernels mask ragged sizes, where Inductor would copy the operands to pad them.
    defaults = {"shape_padding": False}
    if options.data_tiling == "full":
        # An epilogue then follows an unpack, so it is Inductor's, which would skip its casts.
        defaults["emulate_precision_casts"] = True
    patches = {**defaults, **patches}
    table = keep_matmuls(inductor.decompositions(patches), options.coverage == "all" or options.batch_invariant)
    return inductor.compile_graph(gm, inputs, patches | chains, decompositions=inductor.Decompositions(table), **kwargs)


def devices_of(gm: GraphModule, inputs: Sequence[Any]) -> list[torch.device]:
    values = [*inputs, *(node.meta.get("example_value") for node in gm.graph.nodes)]
    return list(dict.fromkeys(each.device for each in values if isinstance(each, torch.Tensor)))


def find_targets(gm: GraphModule, inputs: Sequence[Any], options: Options) -> tuple[dict[torch.device, Target], str]:
    """The target of each device that has one, and what to tell the user if none has."""
    devices = devices_of(gm, inputs)
    gpus = [device for device in devices if device.type == "cuda"]
    if not gpus:
        if options.target and (cpu := torch.device("cpu")) in devices:
            return {cpu: lookup(options.target)}, ""
        where = " and ".join(map(str, devices)) or "cpu"
        return {}, f"its tensors are on {where}. {_HOW_TO_INTERPRET}"
    targets, why_not = {}, ""
    for device in gpus:
        properties = torch.cuda.get_device_properties(device)
        target = from_device(properties)
        if options.target and (target is None or target.arch is not lookup(options.target).arch):
            raise OptionError(
                f"mma.target is {options.target}, but the tensors are on {properties.name}, which can't run its code."
            )
        if target is None:
            why_not = f"we have no description of its GPU, {properties.name}"
        else:
            targets[device] = target
    return targets, why_not
