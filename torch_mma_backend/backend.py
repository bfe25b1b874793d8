"""`torch.compile(backend="mma")`: Inductor, with our passes patched in."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch.fx import Graph, GraphModule

from .compat import dynamo, inductor, mends, require_triton
from .errors import OptionError
from .options import KEYS, Options, split_options
from .passes import pipeline, running
from .passes.prepare.decompositions import keep_matmuls
from .passes.report import remember
from .passes.settings import Settings
from .runtime import history, loader, overlap
from .runtime.precision import Precision
from .targets import Target, from_device, lookup

_HOW_TO_INTERPRET = 'To run kernels in Triton\'s interpreter, pass CPU tensors and options={"mma.target": ...}'


class Backend:
    """Found through the `torch_dynamo_backends` entry point."""

    __name__ = "mma"

    def __init__(self) -> None:
        self._noticed: set[str] = set()
        self._used_cuda_graphs = False

    def __call__(
        self, gm: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        return self.compile(gm, inputs, *read_options(options, mode))

    def compile(
        self, gm: GraphModule, inputs: Sequence[Any], options: Options, patches: Mapping[str, Any], **kwargs: Any
    ) -> Any:
        """Compile a graph. `patches` are Inductor's settings, and `kwargs` go to its `compile_fx`."""
        self._used_cuda_graphs |= bool(inductor.setting(patches, "triton.cudagraphs"))
        if targets := self.targets_or_notice(devices_of(gm, inputs), options, patches):
            compile = partial(compile_with_passes, gm, inputs, options, patches, targets, remember, **kwargs)
            return overlap.compile_guarded(compile, gm, inputs)
        return inductor.compile_graph(gm, inputs, inductor.without_our_passes(patches), **kwargs)

    def targets_or_notice(
        self, devices: Sequence[torch.device], options: Options, patches: Mapping[str, Any]
    ) -> dict[torch.device, Target]:
        """Return the target of each device that has one. If we stand down, return none and tell the user once."""
        targets, why_not = find_targets(devices, options)
        if inductor.needs_native_wrapper(patches):
            targets, why_not = {}, inductor.NATIVE_WRAPPER
        message = f"The mma backend leaves this program to Inductor: {why_not}."
        if not targets and message not in self._noticed:
            self._noticed.add(message)
            warnings.warn(message, stacklevel=2)
        return targets

    def reset(self) -> None:
        """Forget what was compiled and noticed. `torch.compiler.reset` calls this."""
        self._noticed.clear()
        history.forget()
        loader.reset()
        if self._used_cuda_graphs:
            inductor.reset_cuda_graphs()


backend = Backend()


def register() -> None:
    """Make `backend="mma"` work from a checkout that is not installed, and so has no entry point."""
    if "mma" not in torch.compiler.list_backends():
        dynamo.register_backend(backend, name="mma")


class Compilation(Protocol):
    """What our passes must know of the compilation that they are part of."""

    def for_graph(self, graph: Graph) -> Settings | None:
        """Return the settings for a graph, or None where we stand down."""

    def key(self) -> str:
        """Return a key for Inductor's caches, which covers all that `for_graph` may answer."""


def compile_with_passes(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    patches: Mapping[str, Any],
    targets: Mapping[torch.device, Target],
    record: pipeline.Record,
    **kwargs: Any,
) -> Any:
    weights = frozenset(i for i, value in enumerate(inputs) if inductor.is_static_input(value))
    settings = read_settings(options, patches, targets, weights, inductor.freezes(gm, patches))
    patches = with_our_passes(options, patches, settings, record)
    if kwargs.get("decompositions") is None:
        table = keep_matmuls(inductor.decompositions(patches), options.coverage == "all" or options.batch_invariant)
        kwargs["decompositions"] = inductor.Decompositions(table)
    return inductor.compile_graph(gm, inputs, patches, **kwargs)


def read_options(options: Mapping[str, Any] | None, mode: str | None = None) -> tuple[Options, dict[str, Any]]:
    """Check the options of `torch.compile`, and return ours and Inductor's."""
    ours, theirs = split_options(options)
    return ours, inductor.patches_for(mode, theirs, KEYS)


def read_settings(
    options: Options,
    patches: Mapping[str, Any],
    targets: Mapping[torch.device, Target],
    weights: frozenset[int] = frozenset(),
    freezing: bool = False,
) -> Settings:
    """Make the passes' settings from torch's switches and Inductor's as they stand now."""
    return Settings(
        options,
        dict(targets),
        Precision.current(),
        weights,
        freezing=freezing,
        cuda_graphs=bool(inductor.setting(patches, "triton.cudagraphs")),
        max_autotune=any(inductor.setting(patches, name) for name in ("max_autotune", "max_autotune_gemm")),
        deterministic=torch.are_deterministic_algorithms_enabled() or inductor.setting(patches, "deterministic"),
        rounds_as_eager=options.batch_invariant or inductor.setting(patches, "emulate_precision_casts"),
    )


def with_our_passes(
    options: Options, patches: Mapping[str, Any], context: Compilation, record: pipeline.Record
) -> dict[str, Any]:
    """Return Inductor's settings, with our passes after any that they or the global config have."""
    require_triton()
    mends.mend_inductor()
    hooks = {
        hook: inductor.PassSequence(
            inductor.setting(patches, hook), partial(_run_pass, hook, context, record), context.key
        )
        for hook in inductor.HOOKS
    }
    # Our kernels mask ragged sizes, where Inductor would copy the operands to pad them.
    defaults = {"shape_padding": False}
    if options.data_tiling == "full" or options.batch_invariant:
        # Inductor would skip the casts of an epilogue that follows an unpack, and of a side input at some sizes.
        defaults["emulate_precision_casts"] = True
    if running.is_dumping():  # on a cache hit, no pass would run
        defaults |= {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    return {**defaults, **patches, **hooks}


def _run_pass(hook: str, context: Compilation, record: pipeline.Record, graph: Graph) -> None:
    if (settings := context.for_graph(graph)) is None:
        return
    running.dump(f"From torch, at {hook}", graph)
    if hook == "joint_custom_pre_pass":
        pipeline.before_joint(graph, settings)
    elif hook == "joint_custom_post_pass":
        pipeline.after_joint(graph, settings)
    else:
        pipeline.after_autograd(graph, settings, record)


def devices_of(gm: GraphModule, inputs: Sequence[Any]) -> list[torch.device]:
    return list(dict.fromkeys([*inductor.devices_in(inputs), *inductor.devices_in_graph(gm.graph)]))


def find_targets(devices: Sequence[torch.device], options: Options) -> tuple[dict[torch.device, Target], str]:
    """Return the target of each device that has one, and what to tell the user if none has."""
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
