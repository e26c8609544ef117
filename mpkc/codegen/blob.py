"""Encodes a plan as graph.bin. The records are those of runtime_cpp/abi/blob_format.h."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mpkc import _runtime
from mpkc._runtime import NONE
from mpkc.codegen.source import EMPTY_VARIANT, Variants
from mpkc.codegen.weights import Placement
from mpkc.ir.plan import Bucket, MemoryPlan, Plan
from mpkc.ir.quantisation import Quantisation
from mpkc.ir.values import Activation, Cache, Operand, RequestState, Slice, Weight, Workspace
from mpkc.support.arrays import Array, round_up


def encode_sections(
    plan: Plan, variants: Variants, placements: Mapping[Weight, Placement], stop_tokens: Sequence[int]
) -> dict[str, Array]:
    encoder = _Encoder(plan, placements)
    encoder.add_model(stop_tokens)
    for bucket, numbers in zip(plan.buckets, variants.of_operator, strict=True):
        encoder.add_graph(bucket, numbers)
    sections: dict[str, Array] = {"text": np.frombuffer(encoder.text, np.uint8)}
    for name, records in encoder.records.items():
        sections[name] = np.zeros(len(records), _runtime.SECTIONS[name])
        for field in sections[name].dtype.names or ():
            column = sections[name][field]
            column[:] = np.array([record[field] for record in records], column.dtype).reshape(column.shape)
    return sections


def assemble(sections: Mapping[str, Array], build_id: str, version: int = _runtime.FORMAT_VERSION) -> bytes:
    header = np.zeros(1, _runtime.HEADER)
    data = bytearray(header.nbytes)
    for index, name in enumerate(_runtime.SECTIONS):
        header["offsets"][0, index], header["counts"][0, index] = len(data), len(sections[name])
        data += sections[name].tobytes().ljust(round_up(sections[name].nbytes, 8), b"\0")
    header["magic"], header["version"] = _runtime.MAGIC, version
    header["section_count"], header["bytes"], header["build_id"] = len(_runtime.SECTIONS), len(data), build_id
    data[: header.nbytes] = header.tobytes()
    header["checksum"] = _runtime.checksum(np.frombuffer(bytes(data), np.uint8)[_runtime.CHECKSUM_START :], 0)
    return header.tobytes() + data[header.nbytes :]


def _padded(values: Sequence[int], length: int, fill: int) -> list[int]:
    return [*values, *[fill] * (length - len(values))]


def _fields_of(quantisation: Quantisation | None) -> dict[str, int]:
    return {name: getattr(quantisation, name, 0) for name in ("codes", "scale_columns", "has_zeros")}


class _Encoder:
    def __init__(self, plan: Plan, placements: Mapping[Weight, Placement]) -> None:
        self.plan = plan
        self.placements = placements
        self.text = bytearray()
        self.records: dict[str, list[dict[str, Any]]] = {name: [] for name in _runtime.SECTIONS if name != "text"}
        self._known: dict[Hashable, int] = {}

    def add_model(self, stop_tokens: Sequence[int]) -> None:
        graph, target = self.plan.graph, self.plan.target
        roles = [bucket.config.role for bucket in self.plan.buckets]
        self._add(
            "model",
            is_decoder=graph.is_decoder,
            **{f"{role}_graphs": roles.count(role) for role in ("follow", "draft", "move")},
            element=_runtime.ELEMENTS[self.plan.dtype],
            compute_capability=target.compute_capability,
            workers=target.workers,
            loads_in_flight=self.plan.choices.loads_in_flight,
            max_context=graph.max_context,
            vocabulary=graph.vocabulary,
            stop_tokens=_padded(stop_tokens, _runtime.MAX_STOP_TOKENS, -1),
        )
        if graph.ranks > 1:
            self._add("split", ranks=graph.ranks, head_rows=graph.operators[-1].inputs()[0].width)
        for port in graph.ports:
            row_shape = () if graph.is_general else port.row_shape
            self._add(
                "ports",
                name=self._text(port.name),
                is_output=port.is_output,
                row_rank=len(row_shape),
                row_shape=_padded(row_shape, _runtime.MAX_ROW_RANK, 0),
            )

    def add_graph(self, bucket: Bucket, variants: Sequence[int]) -> None:
        tgraph, memory = bucket.tgraph, bucket.memory
        for port in bucket.graph.ports:
            if port.element:
                shape = {"rank": len(port.row_shape), "sizes": _padded(port.row_shape, _runtime.MAX_RANK, 0)}
                self._add("shapes", element=_runtime.ELEMENTS[port.element], is_changed=port.is_changed, **shape)
        operators: dict[int | None, int] = {
            index: self._operator(operator.name, operator.kind, variants[index], operator.operands(), memory)
            for index, operator in enumerate(bucket.graph.operators)
        }
        if empty_count := sum(task.operator is None for task in tgraph.tasks):
            operators[None] = self._operator("empty", "empty", EMPTY_VARIANT, [], memory)
        waits, triggers = tgraph.waits(), tgraph.triggers()
        for index in tgraph.order:
            task = tgraph.tasks[index]
            self._add(
                "tasks",
                operator_index=operators[task.operator],
                tile=task.tile,
                row=task.region.row,
                rows=task.region.rows,
                column=task.region.column,
                columns=task.region.columns,
                wait_event=waits.get(index, NONE),
                trigger_event=triggers.get(index, NONE),
                worker=NONE if index in tgraph.jit else tgraph.workers[index],
            )
        places = {task: place for place, task in enumerate(tgraph.order)}
        for event in tgraph.events:
            consumers = [places[task] for task in event.consumers] or [NONE]
            self._add("events", trigger_count=len(event.producers), first_task=min(consumers), last_task=max(consumers))
        self._add(
            "graphs",
            rows=tgraph.rows,
            task_count=len(tgraph.tasks),
            event_count=len(tgraph.events),
            empty_task_count=empty_count,
            pairs=tgraph.pairs,
            direct_pairs=tgraph.direct_pairs,
        )

    def _add(self, section: str, /, **fields: object) -> int:
        self.records[section].append(fields)
        return len(self.records[section]) - 1

    def _text(self, text: str) -> int:
        if text not in self._known:
            self._known[text] = len(self.text)
            self.text += text.encode() + b"\0"
        return self._known[text]

    def _operator(
        self, name: str, kind: str, variant: int, operands: Sequence[Operand | None], memory: MemoryPlan
    ) -> int:
        buffers = [self._buffer(operand, memory) if operand else NONE for operand in operands]
        padded = _padded(buffers, _runtime.MAX_OPERANDS, NONE)
        return self._add("operators", name=self._text(name), kind=self._text(kind), variant=variant, operands=padded)

    def _buffer(self, operand: Operand, memory: MemoryPlan) -> int:
        """The graphs share their buffers, because only one of them runs at a time."""
        if isinstance(operand, Activation) and operand.element == "none":
            return NONE
        key = (memory, memory.buffers[operand]) if isinstance(operand, Activation) else operand
        if key in self._known:
            return self._known[key]
        kinds = _runtime.BUFFER_KINDS
        if isinstance(key, tuple) and key[1] < 0:
            index = self._add_buffer(kinds["port"], ~key[1], 0)
        elif isinstance(key, tuple):
            kind = kinds["polled" if key[1] in memory.polled else "activation"]
            index = self._add_buffer(kind, 0, memory.sizes[key[1]])
        elif isinstance(key, Workspace):
            rows = max(bucket.tgraph.rows for bucket in self.plan.buckets) if key.for_each_row else 1
            index = self._add_buffer(kinds[key.kind], 0, key.size_in_bytes * rows)
        elif isinstance(key, Cache):
            reach = self.plan.graph.window_reach if key.window else 0
            index = self._add_buffer(kinds["window_cache" if reach else "cache"], reach, key.page_bytes)
        elif isinstance(key, RequestState):
            index = self._add_buffer(kinds["state"], 0, key.size_in_bytes)
        elif key.borrowed:
            index = self._add_buffer(kinds["borrowed"], self._weight(key.pieces[0].weight), 0)
        else:
            kind = kinds["packed" if key.packed else "vector" if key.kind == "rows" else key.kind]
            index = self._add_buffer(kind, key.columns, key.size_in_bytes, key.quantisation)
            for piece in key.pieces:
                self._add("pieces", **vars(piece) | {"weight": self._weight(piece.weight), "buffer": index})
                if self.plan.graph.ranks > 1:
                    self._add("slices", **(piece.slice or Slice(NONE, 0, key.columns))._asdict())
        self._known[key] = index
        return index

    def _add_buffer(self, kind: int, columns: int, size: int, quantisation: Quantisation | None = None) -> int:
        return self._add("buffers", kind=kind, columns=columns, bytes=size, **_fields_of(quantisation))

    def _weight(self, weight: Weight) -> int:
        if weight not in self._known:
            placement = self.placements[weight]
            rows, columns = weight.matrix_shape
            name, element = self._text(weight.stored_name), _runtime.ELEMENTS[placement.dtype]
            record = vars(placement) | {"name": name, "element": element, "rows": rows, "columns": columns}
            self._known[weight] = self._add("weights", **record, **_fields_of(weight.quantisation))
        return self._known[weight]
