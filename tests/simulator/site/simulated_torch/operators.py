"""A kernel for each of torch's CUDA operators, which computes it on the CPU."""

import contextlib
import functools
import warnings

import torch
from torch import Tensor

from simulated_torch import library
from simulated_torch.formulas import FORMULAS
from simulated_torch.library import CPU

# These launch no kernel, so torch's own code serves.
_NATIVE = {
    "_efficientzerotensor", "_fused_sdp_choice", "_local_scalar_dense", "_nested_view_from_buffer",
    "_pin_memory", "_reshape_alias", "as_strided", "empty", "empty_strided", "is_pinned",
    "is_set_to", "record_stream", "resize_", "set_", "unfold", "view", "view_as_complex",
    "view_as_real",
}  # fmt: skip
# These have one kernel for all devices, which launches CUDA's.
_UNLISTED = ["convolution", "convolution_backward"]
# Of the operators on sparse tensors, these launch kernels that the optimizers need.
_SPARSE = ["_coalesce", "add.Tensor", "add_.Tensor", "mul.Tensor", "mul_.Tensor"]
# These take tensors of both devices.
_MIXED = ("copy_", "index", "_index_put_impl_", "_foreach_", "_fused_")
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_library = torch.library.Library("aten", "IMPL")


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _convert(value, convert):
    if isinstance(value, (list, tuple)):
        return type(value)(_convert(item, convert) for item in value)
    return convert(value)


def _for_host(value):
    if isinstance(value, Tensor):
        return library.host_view(value) if value.is_cuda else value
    if isinstance(value, torch.Generator):
        return None
    return CPU if isinstance(value, torch.device) else value


def _zeroed(value):
    return torch.zeros_like(value) if isinstance(value, Tensor) else value


def _frozen(value):
    """A CPU scalar reaches a kernel by value, so a graph keeps what it held at the capture."""
    is_scalar = isinstance(value, Tensor) and not value.is_cuda and not value.dim()
    return value.clone() if is_scalar else value


def _allocate_like(result, device):
    if not isinstance(result, Tensor):
        return result
    if result.is_sparse:
        return library.sparse_like(result, lambda part: part.to(device))
    return torch.empty_like(result, device=device)


@contextlib.contextmanager
def _seeded_by(generator):
    """The CPU's generator stands in, but its own numbers stay as they would be beside a GPU."""
    state, offset = torch.default_generator.get_state(), generator.get_offset()
    generator.set_offset(offset + 4)
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


class _Call:
    """The arguments of one call, by their names."""

    def __init__(self, operator, given):
        self.operator, self.given = operator, given
        self.tensors = _tensors(list(given.values()))
        self.written = _tensors([given.get(name) for name in operator.written])
        on_gpus = [tensor.device for tensor in self.tensors if tensor.is_cuda]
        self.device = on_gpus[0] if on_gpus else torch.device(given.get("device") or "cuda")

    def check_devices(self):
        if not self.operator.name.startswith(_MIXED):
            for tensor in self.tensors:
                if tensor.device != self.device and (tensor.is_cuda or tensor.dim()):
                    places = f"{self.device} and {tensor.device}"
                    raise RuntimeError(f"Expected all tensors to be on the same device: {places}")

    def waits(self):
        if self.operator.name == "index.Tensor":
            return any(index.dtype == torch.bool for index in _tensors(self.given["indices"]))
        return self.operator.waits and self.given.get("output_size") is None

    def on_host(self):
        return {name: _convert(value, _for_host) for name, value in self.given.items()}

    def compute_aside(self, on_host):
        """On copies of what it writes, which are returned too."""
        copies = {
            name: _convert(on_host[name], lambda it: it if it is None else it.clone())
            for name in self.operator.written
            if name in on_host
        }
        return self.operator.compute({**on_host, **copies}), copies

    def size_outputs(self):
        """Only torch can give an empty `out` its memory."""
        outputs = [name for name in self.operator.outputs if isinstance(self.given[name], Tensor)]
        if any(self.given[name].numel() == 0 for name in outputs):
            copies = self.compute_aside(self.on_host())[1]
            for name in outputs:
                self.given[name].resize_(copies[name].shape)

    def results_for(self, computed):
        if self.operator.returned:
            results = tuple(self.given[name] for name in self.operator.returned)
            return results if len(results) > 1 else results[0]
        return _convert(computed, lambda result: _allocate_like(result, self.device))

    def run(self):
        library.enqueue(self.operator.name, self.tensors, self.written)
        randomness = contextlib.nullcontext()
        if self.operator.is_random:
            default = torch.cuda.default_generators[torch._C._cuda_getDevice()]
            randomness = _seeded_by(self.given.get("generator") or default)
        on_host = self.on_host()
        with randomness:
            computed = self.operator.compute(on_host)
        if self.written and self.written[0].is_sparse:
            self.written[0].copy_(_allocate_like(on_host["self"], self.device))
        results = self.results_for(computed)
        if not self.operator.returned:
            pairs = zip(_tensors(results), _tensors(computed))
            made = [(result, value) for result, value in pairs if not result.is_sparse]
            library.enqueue(self.operator.name, [], [result for result, _ in made])
            for result, value in made:
                library.host_view(result).copy_(value)
        return results

    def sample_results(self, on_host):
        """For their shapes. Captured work has not run, so an index may not yet be in range."""
        try:
            return self.compute_aside(on_host)[0]
        except (IndexError, RuntimeError):
            zeroed = {name: _convert(value, _zeroed) for name, value in on_host.items()}
            return self.compute_aside(zeroed)[0]

    def capture(self):
        self.given = {name: _convert(value, _frozen) for name, value in self.given.items()}
        operator, on_host = self.operator, self.on_host()
        makes_results = operator.has_results and not operator.returned
        results = self.results_for(self.sample_results(on_host) if makes_results else None)
        made = _tensors(results) if makes_results else []
        targets = list(map(library.host_view, made))

        def replay():
            computed = operator.compute(on_host)
            for target, value in zip(targets, _tensors(computed)):
                target.copy_(value)

        library.enqueue(operator.name, self.tensors, self.written + made, replay)
        return results


class _Operator:
    def __init__(self, name):
        base, _, overload = name.partition(".")
        function = getattr(getattr(torch.ops.aten, base), overload or "default")
        schema = function._schema
        self.name, self._function = name, FORMULAS.get(name, function)
        self._positional = [each.name for each in schema.arguments if not each.kwarg_only]
        written = [
            each for each in schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        self.written = [each.name for each in written]
        self.outputs = [each.name for each in written if each.kwarg_only]
        self.has_results = bool(schema.returns)
        self.returned = [
            each.name
            for result in schema.returns
            for each in written
            if result.alias_info and result.alias_info.before_set == each.alias_info.before_set
        ]
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self.waits = not _WAITING.isdisjoint(function.tags)
        # torch hands a Python kernel numbers for what were wrapped ones, but few take them back.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(base)
        tensors = [each.name for each in schema.arguments if str(each.type) == "Tensor"]
        self._need_wrapping = [] if takes_numbers else tensors

    def compute(self, given):
        given = dict(given)
        for name in self._need_wrapping:
            if not isinstance(given[name], (Tensor, type(None))):
                dtype = torch.float64 if isinstance(given[name], float) else None
                given[name] = torch.tensor(given[name], dtype=dtype, device=CPU)
        positional = [given.pop(name) for name in self._positional if name in given]
        with torch._C._DisableAutocast():
            return self._function(*positional, **given)

    def __call__(self, *positional, **keywords):
        with torch._C.DisableTorchFunction():
            call = _Call(self, {**dict(zip(self._positional, positional)), **keywords})
            call.check_devices()
            with torch.cuda.device(call.device):
                call.size_outputs()
                if call.waits():
                    torch.cuda.current_stream().synchronize()
                return call.capture() if torch.cuda.is_current_stream_capturing() else call.run()


_operator_named = functools.lru_cache(maxsize=None)(_Operator)


def _kernel_for(name):
    return lambda *positional, **keywords: _operator_named(name)(*positional, **keywords)


def _copy(target, source, non_blocking=False):
    """Between devices torch's own code serves, which has one kernel for the CPU and CUDA."""
    if not isinstance(source, Tensor) or target.device == source.device:
        return _operator_named("copy_")(target, source)
    on_the_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return torch.ops.aten.copy_.default.redispatch(on_the_cpu, target, source, non_blocking)


def register():
    listed = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name[len("aten::") :] for name in listed if name.startswith("aten::")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being overridden.
        for name in {*names, *_UNLISTED}:
            if name.partition(".")[0] not in _NATIVE:
                _library.m.impl(name, "CUDA", _kernel_for(name), False)
        for name in _SPARSE:
            _library.m.impl(name, "SparseCUDA", _kernel_for(name), False)
        _library.m.impl("copy_", "CUDA", _copy, False)
