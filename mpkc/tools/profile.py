"""Shows where the time of one step went: for each operator, along the critical path, and as a file for Perfetto."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mpkc import _runtime
from mpkc.artifact.summary import texts_at
from mpkc.errors import InputError
from mpkc.runtime.model import Model

TRACKS = ("compute", "wait", "load")


@dataclass(frozen=True)
class TracedTask:
    """Its times are microseconds from the step's start. It waits from `begun` until `ready`."""

    index: int
    operator: int
    name: str
    label: str  # Corresponding operators of different layers share a label.
    worker: int
    begun: float
    ready: float
    ended: float
    load_begun: float
    load_ended: float
    sources: tuple[int, ...]  # The task polls the results of these operators.
    wait_event: int
    trigger_event: int


class Trace:
    @staticmethod
    def of(model: Model, work: Callable[[], object], step: int) -> "Trace":
        """`work` must make one launch, and nothing else may use the model meanwhile."""
        _await_idle(model)
        model._handle.trace_step(step)
        work()
        _await_idle(model)
        return Trace(model)

    def __init__(self, model: Model) -> None:
        blob = _runtime.read_blob(str(model.folder / "graph.bin"))
        times = model._handle.read_trace(len(blob["tasks"]))
        (ran,) = times["ended"].nonzero()
        if not len(ran):
            raise InputError("the launch ended before the step that was to be traced; raise --steps-a-launch")
        start, writers, described = int(times["begun"][ran].min()), dict[int, int](), {}
        kinds, names = (texts_at(blob, blob["operators"][key]) for key in ("kind", "name"))
        for number in sorted(set(blob["tasks"]["operator_index"][ran].tolist())):
            record = blob["operators"][number]
            buffers = {buffer for buffer in record["operands"].tolist() if buffer != _runtime.NONE}
            polled = {
                buffer for buffer in buffers if blob["buffers"]["kind"][buffer] == _runtime.BUFFER_KINDS["polled"]
            }
            # Such a buffer has one writer, which is the first to use it.
            sources = tuple({writers.setdefault(buffer, number) for buffer in polled} - {number})
            described[number] = names[number], f"{kinds[number]}{record['variant']}", sources
        self.tasks = []
        for index in ran.tolist():
            task, (*moments, worker) = blob["tasks"][index], times[index].tolist()
            name, label, sources = described[task["operator_index"]]
            begun, ready, ended, *load = ((moment - start) / 1e3 if moment else 0.0 for moment in moments)
            events = int(task["wait_event"]), int(task["trigger_event"])
            self.tasks.append(
                TracedTask(
                    index,
                    int(task["operator_index"]),
                    name,
                    label,
                    worker,
                    begun,
                    min(ready, ended),
                    ended,
                    load[0],
                    load[1],
                    sources,
                    *events,
                )
            )

    def critical_path(self) -> list[TracedTask]:
        """Walks back from the task that ended last, each time to the latest task that it had to follow."""
        by_operator, by_event, previous, last_on = {}, {}, {}, dict[int, TracedTask]()
        for task in sorted(self.tasks, key=lambda timed: timed.ended):
            by_operator[task.operator] = by_event[task.trigger_event] = task
        by_event.pop(_runtime.NONE, None)
        for task in sorted(self.tasks, key=lambda timed: (timed.begun, timed.ended)):
            previous[task.index], last_on[task.worker] = last_on.get(task.worker), task
        path = [max(reversed(self.tasks), key=lambda timed: timed.ended)]
        while True:
            task = path[-1]
            earlier = [
                *(by_operator[source] for source in task.sources),
                by_event.get(task.wait_event),
                previous[task.index],
            ]
            if not (found := [timed for timed in earlier if timed and timed.operator < task.operator]):
                return path[::-1]
            path.append(max(found, key=lambda timed: timed.ended))

    def summary(self) -> dict[str, Any]:
        """Returns the mean times of the tasks that share a label, and their part of the critical path."""
        groups = defaultdict(list)
        for task in self.tasks:
            groups[task.label].append(task)
        rows: dict[str, dict[str, Any]] = {
            label: {
                "operator": label,
                "first": tasks[0].name,
                "count": len({task.operator for task in tasks}),
                "wait_us": sum(task.ready - task.begun for task in tasks) / len(tasks),
                "compute_us": sum(task.ended - task.ready for task in tasks) / len(tasks),
                "path_hand_over_us": 0.0,
                "path_compute_us": 0.0,
            }
            for label, tasks in groups.items()
        }
        now = 0.0
        for task in self.critical_path():
            ready, ended = max(task.ready, now), max(task.ended, now)
            rows[task.label]["path_hand_over_us"] += ready - now
            rows[task.label]["path_compute_us"] += ended - ready
            now = ended
        return {"step_us": now, "operators": list(rows.values())}

    def events(self) -> Iterator[dict[str, Any]]:
        """Uses the Trace Event Format. A worker is a process, with a thread for each track."""
        for worker in sorted({task.worker for task in self.tasks}):
            yield {"ph": "M", "name": "process_name", "pid": worker + 1, "args": {"name": f"worker {worker:03}"}}
            for number, track in enumerate(TRACKS):
                place = {"pid": worker + 1, "tid": _thread(worker, number)}
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": track}}
        critical = {task.index for task in self.critical_path()}
        for task in self.tasks:
            spans = (task.ready, task.ended), (task.begun, task.ready), (task.load_begun, task.load_ended)
            origin = {"task": task.index, "operator": task.name, "critical": task.index in critical}
            for number, (first, last) in enumerate(spans):
                place = {"pid": task.worker + 1, "tid": _thread(task.worker, number)}
                if last > first or number == 0:
                    span = {"ts": round(first + self.lead, 3), "dur": round(last - first, 3)}
                    yield {"ph": "X", "name": task.label, "cat": TRACKS[number], **place, **span, "args": origin}

    @cached_property
    def lead(self) -> float:
        """Returns how long before the step its first load began."""
        return max(-min(task.load_begun for task in self.tasks), 0)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"displayTimeUnit": "ns", "traceEvents": list(self.events())}))


def _await_idle(model: Model) -> None:
    while model.statistics()["is_running"]:
        time.sleep(0.001)


def _thread(worker: int, track: int) -> int:
    return (worker + 1) * 1000 + track + 1
