"""Gives operands better layouts: packs for data tiling, and aligned copies."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ...analysis.intrinsic import type_refusal
from ...analysis.work import bytes_read, traffic
from ...compat import collectives
from ...compat import graph as ops
from ...encodings.packing import Request, materialise, packing_pays
from ...errors import Refusal
from ...ir import Memory, codec
from ...ir.program import loads
from ..custom_ops.packs import HOLD, SET, UNSET, Tag
from ..fuse.seeds import seed_of
from ..fuse.translate import SOURCES
from ..graph.dataflow import Dataflow
from ..graph.edits import call_beside
from ..graph.effects import Effects
from ..graph.nodes import ZERO_PADDED, aten_name, fake, known_dtype, needs_memory
from ..graph.scope import Scope
from ..graph.views import base_of, viewed
from ..match import Contraction, is_contraction, match, operands
from ..settings import Settings

aten = torch.ops.aten
_MIN_REUSE = 512
_MIN_SIDE = 256
_LINE = 128  # bytes


def insert_packs(graph: Graph, settings: Settings) -> None:
    """Ask for data tiling, on the joint graph and before freezing folds constants.

    A pack is an operator like any other. So it is folded once under freezing, and otherwise runs on every call: no
    cache of packed weights can go stale.
    """
    mode = settings.options.data_tiling
    if mode in ("auto", "off") and not settings.freezing:
        return
    scope, derived = Scope(graph, settings), made_of_weights(graph, settings)
    weights = derived if settings.freezing else made_of_weights(graph, settings, everything=False)
    for node in filter(is_contraction, list(graph.nodes)):
        try:
            found = match(node, scope)
        except Refusal:
            continue
        packer = _Packer(found, scope)
        packable = aten_name(node) != "convolution" and not type_refusal(found.types, found.target)
        packable = packable and 0 not in (found.m, found.n, found.k, found.batch)
        packable = packable and not found.block_scales
        if mode != "full" and found.rhs.node in derived and packer.pack_codes(weights, packable):
            continue
        with graph.inserting_before(node):
            if mode == "full" and packable and not found.groups and packer.tile_everything():
                continue
            for operand, other in (found.rhs.node, found.lhs.node), (found.lhs.node, found.rhs.node):
                if operand in weights and other not in weights:
                    packer.pack_weight(operand, other, packable)
                    break


def release_weights(graph: Graph) -> None:
    """Remove each `hold`, now that freezing has run."""
    for node in graph.find_nodes(op="call_function", target=HOLD):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def made_of_weights(graph: Graph, settings: Settings, *, everything: bool = True) -> set[Node]:
    """Return the parameters, with their views and casts, or with `everything` that is made of parameters alone."""
    inputs = graph.find_nodes(op="placeholder")
    found = {node for node in inputs if ops.input_index(node) in ((None,) if settings.freezing else settings.weights)}
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    found -= {node.args[0] for node in writes if settings.freezing}
    for node in graph.nodes:
        tensors = [source for source in node.all_input_nodes if not isinstance(fake(source), torch.SymInt)]
        follows = everything or viewed(node) or aten_name(node) in ("convert_element_type", "clone")
        if (tensors or aten_name(node) in SOURCES) and follows and all(tensor in found for tensor in tensors):
            found.add(node)
    return found


class _Packer:
    """Puts a pack and an unpack around the tensors of one contraction."""

    def __init__(self, found: Contraction, scope: Scope) -> None:
        self.found = found
        self.scope = scope
        self.settings = scope.settings

    def tile_everything(self) -> bool:
        node = self.found.node
        lhs, rhs = self.found.lhs.node, self.found.rhs.node
        if not materialise(self._request("acc"), self.found.target):
            return False
        (rows, depth), (_, columns) = self._matrix_shape(lhs), self._matrix_shape(rhs)
        after = lhs if self.settings.freezing else None
        packed = [
            self._round_trip(lhs, "lhs", rows, depth, rhs if after else None),
            self._round_trip(rhs, "rhs", depth, columns, after),
        ]
        self._replace(packed[0], packed[1])
        users = list(node.users)
        with self.scope.graph.inserting_before(node.next):
            result = self._round_trip(node, "acc", rows, columns, None)
        for user in users:
            user.replace_input_with(node, result)
        return True

    def pack_codes(self, weights: set[Node], packable: bool) -> bool:
        """If the weight is dequantised, pack its codes, and keep freezing from folding them into a wide weight."""
        settings = self.settings
        try:
            seed = seed_of(self.found, self.scope, lambda user: True)
        except Refusal:
            return False
        rhs = seed.product.rhs
        if not loads(rhs) or bytes_read(rhs, "kn") >= rhs[-1].dtype.bytes:
            return False
        inputs = self.scope.graph.find_nodes(op="placeholder")
        varying = [node for node in inputs if node not in weights and isinstance(fake(node), torch.Tensor)]
        after = varying[0] if varying and settings.freezing else None
        op, codes, _ = max(traffic(rhs, "kn"), key=lambda load: load[2] / load[0].dtype.bytes)
        packs = packable and op.dtype.bits == 8 and settings.options.data_tiling != "off"
        for name in dict.fromkeys(memory.tensor for _, memory in loads(rhs)):
            leaf = self.scope.tensors[name]
            users = [user for user in leaf.users if self._may_read_copy(user, leaf)]
            if leaf.op == "placeholder" and users:
                with self.scope.graph.inserting_before(inputs[-1].next):
                    packed = self._packed_codes(leaf, codes, after) if packs and name == codes.tensor else None
                    result = packed or (self._call(HOLD, leaf, after) if after else leaf)
                for user in users:
                    user.replace_input_with(leaf, result)
                while result is not leaf and any(map(ops.is_checkpointed, users)):
                    ops.never_save(result)
                    result = result.all_input_nodes[0]
        return True

    def _may_read_copy(self, user: Node, leaf: Node) -> bool:
        """Whether the user neither writes the tensor, follows a write, returns a view of it, nor needs its address."""
        effects = self.scope.effects
        readers = list(self.scope.flow.consumers(user)) if viewed(user) is leaf else [user]
        if any(needs_memory(reader) or aten_name(reader).startswith("as_strided") for reader in readers):
            return False
        follows_no_write = all(effects.are_in_one_stretch(reader, leaf) for reader in readers)
        return follows_no_write and all(effects.may_share_work(reader, self.found.node) for reader in readers)

    def _packed_codes(self, leaf: Node, memory: Memory, after: Node | None) -> Node | None:
        """Pack the codes, if they are a whole matrix of bytes, each with one or two neighbours along K."""
        tensor, along_k = fake(leaf), memory.access.along("k")
        if tensor.dim() != 2 or not all(isinstance(size, int) for size in tensor.shape) or len(along_k) != 1:
            return None
        grain, order = along_k[0].subaxis.step, [1, 0] if along_k[0].stride == 1 else [0, 1]
        rows, columns = (tensor.shape[dim] for dim in order)
        if not tensor.is_contiguous() or grain not in (1, 2) or (rows * grain, columns) != (self.found.k, self.found.n):
            return None
        permuted = self._call(aten.permute.default, leaf, order)
        matrix = self._round_trip(permuted, "weight", rows, columns, after, 8 // grain)
        return self._call(aten.permute.default, matrix, order)

    def pack_weight(self, weight: Node, other: Node, packable: bool) -> None:
        found, mode = self.found, self.settings.options.data_tiling
        dtype = known_dtype(weight)
        is_right = weight is found.rhs.node
        pays = mode == "auto" and packing_pays(dtype, found.n if is_right else found.m, found.k, found.target)
        if collectives.runs_async_tp(self.scope.graph) or collectives.option_needing_every_matmul(self.scope.graph):
            pays = False  # for a matmul that is left to Inductor, the weight would be unpacked on every call
        static = all(isinstance(size, int) for size in fake(weight).shape[-2:])
        ragged_k = found.groups is not None and found.groups[2] == "k"
        if packable and static and not ragged_k and (pays or mode in ("weights", "full")):
            result = self._packed_weight(weight, is_right, other if self.settings.freezing else None)
        elif self.settings.freezing and fake(weight).device.type == "cpu":
            # On the CPU, freezing would turn the matmul into a call of MKL.
            result = self._call(HOLD, weight, other)
        else:
            return
        self._replace(*((other, result) if is_right else (result, other)))

    def _packed_weight(self, weight: Node, is_right: bool, after: Node | None) -> Node:
        shared = fake(weight).dim() == 3 and self.scope.strides(weight)[0] == 0
        matrix = self._call(aten.select.int, weight, 0, 0) if shared else weight
        turn = [*range(fake(matrix).dim() - 2), -1, -2]
        matrix = matrix if is_right else self._call(aten.permute.default, matrix, turn)
        *_, rows, columns = fake(matrix).shape
        matrix = self._round_trip(matrix, "weight", rows, columns, after)
        matrix = matrix if is_right else self._call(aten.permute.default, matrix, turn)
        return self._call(aten.expand.default, matrix, [self._size(weight, 0), -1, -1]) if shared else matrix

    def _replace(self, lhs: Node, rhs: Node) -> None:
        first = int(aten_name(self.found.node) in ("addmm", "baddbmm"))
        self.found.node.update_arg(first, lhs)
        self.found.node.update_arg(first + 1, rhs)

    def _request(self, role: str) -> Request:
        *_, m, n = self.scope.shape(self.found.node)
        return Request(role, self.found.types, (m, n, self.found.k))

    def _round_trip(self, node: Node, role: str, rows: Any, columns: Any, after: Node | None, bits: int = 0) -> Node:
        request = self._request(role)
        if role == "weight":
            # The same for every use, so that uses of one weight share one packed copy.
            request = Request(role, request.types, (0, columns, rows), bits)
        tag = codec.dumps(Tag(request, self.found.target.name))
        # The two ends of the matmul mark the bounds of its checkpointed block.
        packed = self._call(SET, node, tag, shared=False)
        return self._call(UNSET, packed, tag, rows, columns, after, shared=role != "acc")

    def _matrix_shape(self, node: Node) -> tuple[int | Node, int | Node]:
        rank = fake(node).dim()
        return self._size(node, rank - 2), self._size(node, rank - 1)

    def _size(self, node: Node, dim: int) -> int | Node:
        size = fake(node).shape[dim]
        return size if isinstance(size, int) else self._call(aten.sym_size.int, node, dim)

    def _call(self, op: Any, *args: Any, shared: bool = True) -> Node:
        node = call_beside(self.found.node, op, *args)
        if shared:
            ops.share_between_checkpoints(node)
        self.scope.flow.add_beside(node, self.found.node)
        return node


def align(graph: Graph, settings: Settings) -> None:
    """Give an awkward operand a better copy, where it is read often enough to repay that.

    Rows that are not 16-byte aligned, as in the gradient of a vocabulary of 50,257, are padded. An 8-bit operand that
    is not K-contiguous is transposed. Inductor fuses the copy into whatever produces it.
    """
    effects = Effects(flow := Dataflow(graph))
    copies: dict[tuple[Node, int], Node] = {}  # both gradients of a layer read one matrix, one of them transposed
    previous: Node | None = None
    for node in flow:
        if aten_name(node) in ("mm", "addmm", "_int_mm") and settings.targets.get(fake(node).device):
            if previous and not effects.may_share_work(previous, node):
                copies.clear()
            previous = node
            for operand, k, reuse in zip(operands(node)[:2], (1, 0), fake(node).shape[::-1], strict=True):
                if operand and _at_least(reuse, _MIN_REUSE) and (inner := _inner_of_copy(operand, k)) is not None:
                    with graph.inserting_before(node):
                        node.replace_input_with(operand, _copy(operand, inner, node, copies))


def _at_least(size: int | torch.SymInt, least: int) -> bool:
    return isinstance(size, int) and size >= least


def _inner_of_copy(operand: Node, k: int) -> int | None:
    """Return the dimension along which a copy should be contiguous, if the operand needs one. `k` is the one of K."""
    tensor, base = fake(operand), base_of(operand)
    if ops.namespace(base) == "mma" or any(isinstance(size, int) and size < _MIN_SIDE for size in tensor.shape):
        return None
    for dim, stride in enumerate(tensor.stride()):
        if isinstance(stride, int) and stride == 1:
            inner = k if tensor.itemsize == 1 else dim
            size = tensor.shape[inner]
            return inner if isinstance(size, int) and (inner != dim or size * tensor.itemsize % 16) else None
    return None


def _copy(operand: Node, inner: int, user: Node, copies: dict[tuple[Node, int], Node]) -> Node:
    size = fake(operand).shape[inner]
    order = [1 - inner, inner]
    vector = 16 // fake(operand).itemsize
    turned = viewed(operand) if aten_name(operand) == "permute" and operand.args[1] == [1, 0] else None
    key = (turned, 1 - inner) if turned else (operand, inner)
    if key not in copies:
        # With nothing to add, a pad would keep its input's strides.
        rows, extra = call_beside(user, aten.permute.default, operand, order), -size % vector or _LINE
        copies[key] = call_beside(user, aten.constant_pad_nd.default, rows, [0, extra])
        copies[key].meta[ZERO_PADDED] = True
    return call_beside(user, aten.permute.default, call_beside(user, aten.slice.Tensor, copies[key], 1, 0, size), order)
