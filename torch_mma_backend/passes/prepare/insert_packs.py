"""The pass that asks for data tiling. It runs on the joint graph, before freezing folds constants.

A pack is an operator like any other. So it is folded once under freezing, and otherwise runs on every
call: no cache of packed weights can go stale.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ...analysis.intrinsic import type_refusal
from ...analysis.work import bytes_read, traffic
from ...compat import graph as ops
from ...encodings.packing import Request, materialise, packing_pays
from ...errors import Refusal
from ...ir import codec
from ...ir.program import Memory, loads
from ..custom_ops.packs import HOLD, SET, UNSET, Tag
from ..fuse.seeds import seed_of
from ..fuse.translate import SOURCES
from ..graph.nodes import aten_name, call_beside, dtype_of, fake, needs_memory, viewed
from ..graph.scope import Scope
from ..match.contraction import Contraction
from ..match.matmuls import is_contraction, match
from ..settings import Settings

aten = torch.ops.aten


def insert_packs(graph: Graph, settings: Settings) -> None:
    mode = settings.options.data_tiling
    if mode in ("auto", "off") and not settings.freezing:
        return
    scope, derived = Scope(graph, settings), _weights(graph, settings, everything=True)
    weights = derived if settings.freezing else _weights(graph, settings, everything=False)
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


def _weights(graph: Graph, settings: Settings, *, everything: bool) -> set[Node]:
    """The parameters, with their views and casts, or with `everything` that is made of parameters alone."""
    inputs = graph.find_nodes(op="placeholder")
    found = {node for node in inputs if ops.input_index(node) in ((None,) if settings.freezing else settings.weights)}
    found -= {
        node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default) if settings.freezing
    }
    for node in graph.nodes:
        tensors = [each for each in node.all_input_nodes if not isinstance(fake(each), torch.SymInt)]
        follows = everything or viewed(node) or aten_name(node) in ("convert_element_type", "clone")
        if (tensors or aten_name(node) in SOURCES) and follows and all(each in found for each in tensors):
            found.add(node)
    return found


class _Packer:
    """Puts a pack and an unpack around the tensors of one contraction."""

    def __init__(self, found: Contraction, scope: Scope) -> None:
        self.found, self.scope, self.settings = found, scope, scope.settings

    def tile_everything(self) -> bool:
        found, node = self.found, self.found.node
        lhs, rhs = found.lhs.node, found.rhs.node
        if not materialise(self._request("acc"), found.target):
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
        found, scope, settings = self.found, self.scope, self.settings
        try:
            seed = seed_of(found, scope, lambda user: True)
        except Refusal:
            return False
        rhs = seed.product.rhs
        if not loads(rhs) or bytes_read(rhs, "kn") >= rhs[-1].dtype.bytes:
            return False
        inputs = scope.graph.find_nodes(op="placeholder")
        varying = [each for each in inputs if each not in weights and isinstance(fake(each), torch.Tensor)]
        after = varying[0] if varying and settings.freezing else None
        op, codes, _ = max(traffic(rhs, "kn"), key=lambda load: load[2] / load[0].dtype.bytes)
        packs = packable and op.dtype.bits == 8 and settings.options.data_tiling != "off"
        for name in dict.fromkeys(memory.tensor for _, memory in loads(rhs)):
            leaf = scope.tensors[name]
            users = [user for user in leaf.users if self._may_read_copy(user, leaf)]
            if leaf.op == "placeholder" and users:
                with scope.graph.inserting_before(inputs[-1].next):
                    packed = self._packed_codes(leaf, codes, after) if packs and name == codes.tensor else None
                    result = packed or (self._call(HOLD, leaf, after) if after else leaf)
                for user in users:
                    user.replace_input_with(leaf, result)
                while result is not leaf and any(map(ops.is_checkpointed, users)):
                    ops.never_save(result)
                    result = result.all_input_nodes[0]
        return True

    def _may_read_copy(self, user: Node, leaf: Node) -> bool:
        """Not what writes the tensor, follows a write, returns a view of it, or depends on where it lies."""
        flow, effects = self.scope.flow, self.scope.effects
        readers = list(flow.consumers(user)) if viewed(user) is leaf else [user]
        if any(needs_memory(each) or aten_name(each).startswith("as_strided") for each in readers):
            return False
        return all(
            effects.are_in_one_stretch(each, leaf) and effects.may_share_work(each, self.found.node) for each in readers
        )

    def _packed_codes(self, leaf: Node, memory: Memory, after: Node | None) -> Node | None:
        """None unless the codes are a whole matrix of bytes, each with one or two neighbours along K."""
        tensor, along_k = fake(leaf), memory.access.along("k")
        if tensor.dim() != 2 or not all(isinstance(size, int) for size in tensor.shape) or len(along_k) != 1:
            return None
        grain, order = along_k[0].subaxis.step, [1, 0] if along_k[0].stride == 1 else [0, 1]
        rows, columns = (tensor.shape[dim] for dim in order)
        if not tensor.is_contiguous() or grain not in (1, 2) or (rows * grain, columns) != (self.found.k, self.found.n):
            return None
        matrix = self._round_trip(
            self._call(aten.permute.default, leaf, order), "weight", rows, columns, after, 8 // grain
        )
        return self._call(aten.permute.default, matrix, order)

    def pack_weight(self, weight: Node, other: Node, packable: bool) -> None:
        found, settings, mode = self.found, self.settings, self.settings.options.data_tiling
        dtype, is_right = dtype_of(weight), weight is found.rhs.node
        assert dtype
        pays = mode == "auto" and packing_pays(dtype, found.n if is_right else found.m, found.k, found.target)
        static = all(isinstance(size, int) for size in fake(weight).shape[-2:])
        ragged_k = found.groups is not None and found.groups[2] == "k"
        if packable and static and not ragged_k and (pays or mode in ("weights", "full")):
            result = self._packed_weight(weight, is_right, other if settings.freezing else None)
        elif settings.freezing and fake(weight).device.type == "cpu":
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
