"""The tensors and the nodes of an ONNX model. Field numbers are those of onnx.proto."""

import math
from dataclasses import dataclass, field

from weightprint.formats import limits
from weightprint.formats.limits import check_limit

from .wire import BYTES, FIXED_32, VARINT, Field, Wire

FLOAT, DOUBLE = 1, 11


@dataclass(slots=True)
class Tensor:
    name: str = ""
    data_type: int = 0
    shape: list[int] = field(default_factory=list)
    raw: Field | None = None
    listed: Field | None = None
    """`float_data` or `double_data`, which are laid out as raw data is, or else `int32_data`."""
    is_external: bool = False
    external: dict[str, str] = field(default_factory=dict)
    is_constant: bool = False
    """The value of a node's attribute, and not an initializer."""
    is_sparse: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(slots=True)
class Node:
    name: str = ""
    operator: str = ""
    inputs: list[str] = field(default_factory=list)
    output: str = ""
    """The first."""


class Graph:
    """A model's main graph, its subgraphs and its functions, as one."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.tensors: list[Tensor] = []
        self.nodes: list[Node] = []

    async def read_model(self) -> None:
        has_graph = False
        async for entry in self.wire.fields(Field(0, BYTES, 0, self.wire.file.size)):
            if entry.number == 7:
                has_graph = True
                await self._graph(entry, 1)
            elif entry.number == 25:
                async for part in self.wire.fields(entry):
                    if part.number == 7:
                        await self._node(part, 1)
        if not has_graph:
            raise self.wire.malformed("it has no graph")

    async def _graph(self, message: Field, depth: int) -> None:
        check_limit(self.wire.file.location, "its graphs' nesting", depth, limits.MAX_NESTING)
        async for entry in self.wire.fields(message):
            if entry.number == 1:
                await self._node(entry, depth)
            elif entry.number == 5:
                self._add(await self._tensor(entry))
            elif entry.number == 15:
                self._add(await self._sparse(entry))

    def _add(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        location = self.wire.file.location
        check_limit(location, "the number of tensors", len(self.tensors), limits.MAX_TENSORS)

    async def _node(self, message: Field, depth: int) -> None:
        wire, node, held = self.wire, Node(), list[Tensor]()
        async for entry in wire.fields(message):
            if entry.number == 1:
                node.inputs.append(await wire.text(entry))
            elif entry.number == 2:
                node.output = node.output or await wire.text(entry)
            elif entry.number == 3:
                node.name = await wire.text(entry)
            elif entry.number == 4:
                node.operator = await wire.text(entry)
            elif entry.number == 5:
                held += await self._attribute(entry, depth)
        if node.inputs:
            self.nodes.append(node)
        for tensor in held:
            tensor.name, tensor.is_constant = node.output, True
            self._add(tensor)

    async def _attribute(self, message: Field, depth: int) -> list[Tensor]:
        tensors, floats, name = [], Tensor(data_type=FLOAT, shape=[0]), ""
        async for entry in self.wire.fields(message):
            if entry.number == 1:
                name = await self.wire.text(entry)
            elif entry.number in (5, 10):
                tensors.append(await self._tensor(entry))
            elif entry.number in (22, 23):
                tensors.append(await self._sparse(entry))
            elif entry.number in (6, 11):
                await self._graph(entry, depth + 1)
            elif entry.number == 7 and entry.kind in (BYTES, FIXED_32):
                floats.shape[0] += entry.length // 4
                floats.listed = entry
        # Other operators' short lists are settings. Long ones are a classical model's weights.
        is_weight = name == "value_floats" or floats.size > 2 * limits.MAX_RANK
        return [*tensors, floats] if is_weight else tensors

    async def _tensor(self, message: Field) -> Tensor:
        wire, tensor, lists = self.wire, Tensor(), dict[int, Field | None]()
        async for entry in wire.fields(message):
            if entry.number == 1:
                await self._extend(tensor.shape, entry)
            elif entry.number == 2 and entry.kind == VARINT:
                tensor.data_type = entry.value
            elif entry.number == 8:
                tensor.name = await wire.text(entry)
            elif entry.number == 9 and entry.kind == BYTES:
                tensor.raw = entry
            elif entry.number in (4, 5, 10):
                lists[entry.number] = None if entry.number in lists else entry
            elif entry.number == 13:
                pair = {part.number: await wire.text(part) async for part in wire.fields(entry)}
                tensor.external[pair.get(1, "")] = pair.get(2, "")
            elif entry.number == 14 and entry.kind == VARINT:
                tensor.is_external = entry.value == 1
        tensor.listed = lists.get({FLOAT: 4, DOUBLE: 10}.get(tensor.data_type, 5))
        return tensor

    async def _sparse(self, message: Field) -> Tensor:
        tensor = Tensor(data_type=FLOAT, is_sparse=True)
        async for entry in self.wire.fields(message):
            if entry.number == 1:
                tensor.name = (await self._tensor(entry)).name
            elif entry.number == 3:
                await self._extend(tensor.shape, entry)
        return tensor

    async def _extend(self, shape: list[int], entry: Field) -> None:
        shape += await self.wire.integers(entry)
        location = self.wire.file.location
        check_limit(location, "the rank of a tensor", len(shape), limits.MAX_RANK)
        most = limits.MAX_ROWS * limits.MAX_ROW_WIDTH
        check_limit(location, "the size of a tensor", math.prod(filter(None, shape)), most)
