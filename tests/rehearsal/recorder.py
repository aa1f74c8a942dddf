"""Watches every operation of a rank: what it sends and holds, what races, and where the host waits."""

import weakref
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode

from tests.rehearsal.streams import Device, Event, Stream, caller

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm}
NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


@dataclass
class Message:
    """`sent` is what this rank sends if the collective runs as a ring.

    It is `overlapped` if a matrix product of a backward pass is queued while it is still on its way.
    """

    kind: str
    ranks: tuple
    dtype: torch.dtype
    size: int
    sent: float
    overlapped: bool = False


@dataclass
class Step:
    """What happened from the start of one training step to the start of the next."""

    messages: list = field(default_factory=list)
    host_waits: list = field(default_factory=list)
    host_messages: list = field(default_factory=list)
    kernels: list = field(default_factory=list)

    @property
    def sent(self):
        return sum(message.sent for message in self.messages)


@dataclass
class Record:
    """`steps[0]` is the start-up. `first_use` has the step in which each kind of message met each group."""

    steps: list = field(default_factory=lambda: [Step()])
    races: set = field(default_factory=set)
    strays: set = field(default_factory=set)
    first_use: dict = field(default_factory=dict)
    peak: int = 0
    peak_at: str = ""


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return (
        [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


class Recorder(TorchDispatchMode):
    """Collectives behave as NCCL's do. Each group has a stream, which first waits for the caller's, and
    waiting for a collective orders the caller's stream after it without stopping the host.

    It patches torch for good, so it belongs in a process of its own.
    """

    def __init__(self, device_type):
        super().__init__()
        self.device_type, self.record = device_type, Record()
        self.device = Device(lambda: self.step.host_waits.append(caller()), self.record.races.add)
        self.device.serve_deepspeed()
        self._group_streams, self._in_flight = {}, {}
        self._sizes, self._held = {}, 0
        wait, resize = dist.Work.wait, torch.UntypedStorage.resize_

        def wait_in_order(work, *arguments):
            self._arrive(work)
            return wait(work, *arguments)

        def resize_in_order(storage, size):
            if id(storage) in self._sizes:
                self.device.run(self.device.current, "resize", [], [storage])
                self._count(id(storage), size)
            return resize(storage, size)

        dist.Work.wait = FakeWork.wait = wait_in_order
        torch.UntypedStorage.resize_ = resize_in_order

    @property
    def step(self):
        return self.record.steps[-1]

    def mark_steps_of(self, engine_class):
        train_step = engine_class.train_step

        def marked(*arguments):
            self.record.steps.append(Step())
            return train_step(*arguments)

        engine_class.train_step = marked

    def execute(self, operator, arguments, options):
        return operator(*arguments, **options)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        result = self.execute(operator, arguments, options)
        if operator.is_view or operator.namespace in ("prim", "profiler"):
            return result
        declared = operator._schema.arguments
        given = dict(zip((argument.name for argument in declared), arguments, strict=False)) | options
        inputs, outputs = tensors_in(list(given.values())), tensors_in(result)
        on_device = [tensor for tensor in inputs + outputs if tensor.device.type == self.device_type]
        for tensor in outputs:
            self._track(tensor)
        if "c10d" in operator.namespace:
            self._collective(operator, given, result, on_device)
        elif on_device and operator.overloadpacket not in NO_KERNEL:
            changed = [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]
            self._kernel(operator, given, inputs, outputs + tensors_in(changed))
        return result

    def _kernel(self, operator, given, reads, writes):
        packet, stream = operator.overloadpacket, self.device.current
        self.device.run(stream, packet.__name__, reads, writes)
        self.step.kernels.append(caller())
        on_host = [tensor for tensor in reads + writes if tensor.device.type != self.device_type]
        is_transfer = packet in (aten.copy_, aten._to_copy) and on_host
        if packet is aten._local_scalar_dense or (is_transfer and not given.get("non_blocking")):
            stream.synchronize()
        elif not is_transfer and any(tensor.dim() for tensor in on_host):
            self.record.strays.add(f"{packet.__name__} at {caller()}")
        if packet in PRODUCTS and torch._C._current_graph_task_id() >= 0:
            for _, message in self._in_flight.values():
                message.overlapped = True

    def _collective(self, operator, given, result, tensors):
        kind = operator.overloadpacket.__name__.replace("_", "")
        if kind == "waittensor":
            return self._arrive(result.untyped_storage())
        if not tensors:
            return self.step.host_messages.append(caller())
        if operator.namespace == "c10d":
            group, written = dist.ProcessGroup.unbox(given["process_group"]), next(iter(given.values()))
            handle = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        else:
            group, written = dist.distributed_c10d._resolve_process_group(given["group_name"]), result
            handle = result.untyped_storage()
        assert all(tensor.is_contiguous() for tensor in tensors), f"NCCL refuses the strides at {caller()}"

        if group.group_name not in self._group_streams:
            self._group_streams[group.group_name] = Stream(self.device)
        stream = self._group_streams[group.group_name]
        stream.wait_stream(self.device.current)
        self.device.run(stream, kind, tensors, [] if kind == "send" else tensors_in(written))
        size, ranks = max(tensor.nbytes for tensor in tensors), tuple(dist.get_process_group_ranks(group))
        ring = (len(ranks) - 1) / len(ranks)
        share = {"send": 1, "recv": 0, "allreduce": 2 * ring}.get(kind, ring)
        message = Message(kind, ranks, tensors[0].dtype, size, size * share)
        self._in_flight[handle] = Event(self.device).record(stream), message
        if not given.get("async_op", True):
            self._arrive(handle)
        if len(ranks) > 1:
            self.step.messages.append(message)
            # NCCL connects a group once for its rings, and again for messages between pairs.
            use = group.group_name, kind if kind.startswith("alltoall") else "ring"
            self.record.first_use.setdefault(use, len(self.record.steps) - 1)
        if kind == "barrier":
            self.device.synchronize()

    def _arrive(self, handle):
        if handle in self._in_flight:
            self.device.current.wait_event(self._in_flight.pop(handle)[0])

    def _track(self, tensor):
        if tensor.device.type == self.device_type and not tensor.is_sparse:
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes:
                weakref.finalize(storage, self._forget, id(storage))
            self._count(id(storage), storage.nbytes())

    def _count(self, key, size):
        self._held += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        if self._held > self.record.peak:
            self.record.peak, self.record.peak_at = self._held, caller()

    def _forget(self, key):
        self._held -= self._sizes.pop(key)
