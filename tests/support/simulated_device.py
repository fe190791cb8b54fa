"""Simulate an accelerator that computes on the CPU, and refuses whatever cuda or mps would.

`install` makes it torch's accelerator for good, so it needs a process of its own.
"""

import functools
import re
import traceback
from collections import Counter
from importlib.resources import files
from types import SimpleNamespace

import torch
import yaml
from torch import Tensor
from torch.utils import backend_registration

NAME = "simulated"
aten = torch.ops.aten
COPIES = {aten.copy_, aten._copy_from, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Besides the pointwise operations, these take a 0-dim tensor from the CPU.
FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_}
TAKE_SCALARS = {*INDEXING, *FILLS, aten.floor_divide, aten.floor_divide_}
# All other operations reach `run` through a DeviceTensor. The last would be split, and round anew.
KERNELS = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten._copy_from.default,
    aten.silu_backward.default,
)
AUTOCASTS = {
    "LOWER_PRECISION_FP": torch.bfloat16,
    "FP32": torch.float32,
    "FP32_SET_OPT_DTYPE": torch.float32,
}
# Besides views, these give the device no work.
NO_WORK = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten._unsafe_view}
NO_WORK |= {aten._local_scalar_dense}
# The host must wait for the result of these, or for its size.
WAITING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}
WAITING |= {aten.repeat_interleave, aten._unique2, aten.unique_consecutive}
# How often each operation ran on the device.
calls = Counter()
# The "launches" and the "syncs" that cuda would have made.
counts = Counter()
deferred = []


class Refused(Exception):
    """This is not a RuntimeError, which code that probes a device would swallow."""


def refuse(reason):
    """An error in a backward pass would abort the process, so `run` raises it afterwards."""
    error = Refused(reason)
    if not in_backward():
        raise error
    error.add_note("".join(traceback.format_stack(limit=8)))
    deferred[:] = deferred or [error]


def in_backward():
    return torch._C._current_graph_task_id() != -1


@functools.cache
def native_functions():
    """Return the backends that have a kernel for each of torch's operations, by its name."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {
        entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)
    }

    def backends(entry):
        direct = {key for keys in entry.get("dispatch", ()) for key in keys.split(", ")}
        delegate = entry.get("structured_delegate")
        return direct | backends(entries[delegate]) if delegate else direct

    return {name: backends(entry) for name, entry in entries.items()}


@functools.cache
def mps_lacks(name):
    backends = native_functions().get(name, ())
    return "CPU" in backends and not any(key.startswith(("MPS", "Composite")) for key in backends)


class DeviceTensor(Tensor):
    """`host` has the data. With `is_cuda` set, the device has float64 and every operation."""

    is_cuda = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if not cls.is_cuda and (host.dtype == torch.float64 or host.layout != torch.strided):
            refuse(f"mps has no tensors of {host.dtype} and {host.layout}")
        layout = host.shape, host.stride(), host.storage_offset()
        # A view of an ordinary tensor stays an ordinary one.
        with torch._C._InferenceMode(host.is_inference()):
            tensor = Tensor._make_wrapper_subclass(
                cls, *layout, dtype=host.dtype, device=torch.device(NAME, 0)
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        # Inference mode hands over composites whole, which would hide their parts.
        if is_composite(operation):
            return operation._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return run(operation, *args, **kwargs)

    def __repr__(self):
        return f"{self.host} on {NAME}"

    def __reduce_ex__(self, protocol):
        return restored, (self.host,)

    def tolist(self):
        counts["syncs"] += 1
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            refuse("numpy needs a tensor on the CPU")
        return self.host.numpy(force=True)


def real_type(value):
    """Return what `type` would say on a real device."""
    return Tensor if isinstance(value, DeviceTensor) else type(value)


def restored(host):
    """Put an unpickled tensor where `map_location` says, or else on the device again."""
    return host.to(torch._utils._get_restore_location(torch.device(NAME, 0)))


@functools.cache
def is_composite(operation):
    has, keys = operation.has_kernel_for_dispatch_key, torch.DispatchKey
    return has(keys.CompositeImplicitAutograd) and not has(keys.CPU)


def mapped(change, value):
    """Apply `change` throughout nested lists, several times faster than torch's `tree_map`."""
    if type(value) in (list, tuple):
        return type(value)([mapped(change, item) for item in value])
    return change(value)


def check(operation, args, kwargs):
    if not DeviceTensor.is_cuda and mps_lacks(operation.name().removeprefix("aten::")):
        refuse(f"mps lacks {operation}")
    packet = operation.overloadpacket
    if packet in COPIES:
        return
    if packet in INDEXING and isinstance(args[0], DeviceTensor):
        args = args[0], *args[2:]
    takes_scalars = packet in TAKE_SCALARS or torch.Tag.pointwise in operation.tags
    written = kwargs.get("out", args[0]) if operation._schema.is_mutable else None

    def check_argument(argument):
        if isinstance(argument, torch.Generator):
            refuse(f"{operation} got a generator of the CPU")
        is_elsewhere = isinstance(argument, Tensor) and not isinstance(argument, DeviceTensor)
        if is_elsewhere and (argument.ndim or argument is written or not takes_scalars):
            refuse(f"{operation} mixes {NAME} with {argument.device} {list(argument.shape)}")

    mapped(check_argument, [*args, *kwargs.values()])


def makes_host_wait(operation, args, kwargs):
    packet = operation.overloadpacket
    if packet is aten._to_copy:
        return (kwargs.get("device") or args[0].device).type != NAME
    if packet in COPIES:
        target, source = args[:2] if packet is aten.copy_ else args[1::-1]
        crosses = isinstance(source, Tensor) and source.device != target.device
        non_blocking = any(args[2:]) or kwargs.get("non_blocking")
        return crosses and not (non_blocking and isinstance(target, DeviceTensor))
    if packet in INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or (index.is_cpu and index.ndim) for index in indices)
    return packet in WAITING and kwargs.get("output_size") is None


def pack_int4(pairs, inner_tiles):
    """Stand in for torch's packing on mps, with its checks. The layout is the device's secret."""
    rows, width = len(pairs), 2 * pairs.shape[1]
    if pairs.dtype != torch.uint8 or rows % 8 or width % (16 * inner_tiles):
        refuse(f"no int4 packing of {pairs.dtype} {list(pairs.shape)}")
    return pairs.clone().view(torch.int32).view(rows // 8, -1, 32, inner_tiles // 2)


def multiply_int4(x, packed, group, table):
    """Stand in for torch's product, as its own tests define it: even columns are the high bits."""
    if not x.is_contiguous() or x.dtype != table.dtype or group not in (32, 64, 128, 256):
        refuse(f"no int4 product with {x.dtype} {x.stride()} in groups of {group}")
    pairs = packed.view(8 * len(packed), -1).view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten(1).T
    scales, zeros = table.float().repeat_interleave(group, dim=0).unbind(-1)
    return (x.float() @ ((codes - 8.0) * scales + zeros)).to(x.dtype)


# A CPU lacks these operations.
STAND_INS = {
    aten._convert_weight_to_int4pack.default: pack_int4,
    aten._weight_int4pack_mm.default: multiply_int4,
}


class TritonKernel:
    """Count a kernel's launches. Given the `interpreted` kernel, also run it on the host's data."""

    def __init__(self, interpreted=None):
        self.interpreted = interpreted

    def __getitem__(self, grid):
        def on_host(value):
            if isinstance(value, Tensor) and not isinstance(value, DeviceTensor):
                refuse(f"a Triton kernel got a tensor on {value.device}")
            return value.host if isinstance(value, DeviceTensor) else value

        def launch(*args, **options):
            counts["launches"] += 1
            args = mapped(on_host, args)
            if self.interpreted is not None:
                self.interpreted[grid](*args, **options)

        return launch


def triton_kernels(interpreted=None):
    """Return what stands in for the module of Triton kernels, which `interpreted` may be."""
    names = "shrink", "expand", "add_rows"
    return SimpleNamespace(**{n: TritonKernel(getattr(interpreted, n, None)) for n in names})


def run(operation, *args, **kwargs):
    if deferred and not in_backward():
        raise deferred.pop()
    check(operation, args, kwargs)
    calls[operation] += 1
    counts["launches"] += not (operation.is_view or operation.overloadpacket in NO_WORK)
    counts["syncs"] += makes_host_wait(operation, args, kwargs)
    given = {}

    def on_host(value):
        if isinstance(value, Tensor):
            host = value.host if isinstance(value, DeviceTensor) else value
            given[id(host)] = value
            return host
        is_here = isinstance(value, torch.device) and value.type == NAME
        return torch.device("cpu") if is_here else value

    def on_device(host):
        if not isinstance(host, Tensor):
            return host
        if not (operation._schema.is_mutable and id(host) in given):
            return DeviceTensor(host)
        tensor = given[id(host)]
        if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
            tensor.data = DeviceTensor(host)
        return tensor

    if operation is aten._copy_from.default:
        on_host(args[1]).copy_(on_host(args[0]))
        return args[1]
    if operation is aten.histc.default:
        # transformers gives it integers on a device that it does not know, as it does on cuda.
        args = args[0].float(), *args[1:]
    compute = STAND_INS.get(operation, operation)
    result = compute(*mapped(on_host, args), **{key: on_host(kwargs[key]) for key in kwargs})
    leaves = (device := kwargs.get("device")) is not None and device.type != NAME
    return result if leaves else mapped(on_device, result)


def autocast_operations(macro):
    """Yield the operations that cuda's autocast handles alike, from torch's header."""
    header = (files("torch") / "include/ATen/autocast_mode.h").read_text("utf-8")
    listed = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
    for name, overload in re.findall(r" _\((\w+)(?:, (\w+))?\)", listed):
        yield getattr(getattr(aten, name), overload or "default")


def autocast(operation, dtype, /, *args, **kwargs):
    def cast(argument):
        return (
            argument.to(dtype)
            if isinstance(argument, DeviceTensor) and argument.is_floating_point()
            else argument
        )

    with torch.autocast(NAME, torch.bfloat16, enabled=False):
        return operation(*mapped(cast, args), **{key: cast(kwargs[key]) for key in kwargs})


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device):
        return None

    def set_rng_state(self, state, device):
        """Random numbers come from the CPU's generator."""


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    # The device has no thread or stream of its own.
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    for operation in KERNELS:
        library.impl(operation, functools.partial(run, operation), "PrivateUse1")
    for macro, dtype in AUTOCASTS.items():
        for operation in autocast_operations(macro):
            kernel = functools.partial(autocast, operation, dtype)
            library.impl(operation, kernel, "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # The kernels last as long as their libraries, which the cache keeps.
    return library, others
