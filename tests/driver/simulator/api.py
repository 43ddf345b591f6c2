"""The driver API. A method has its function's name and parameters; `int` marks those of 32 bits.

What a method returns goes into the record of its call. Work is done before the call returns,
unless its stream is being captured.
"""

import struct
from collections import defaultdict, namedtuple

from errors import DriverError, Result, require
from functions import Function
from images import check_loadable, read_image

_DEFAULT_STREAMS = (0, 1, 2)
_NON_BLOCKING = 1
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES, _LARGE_CLUSTERS = 1, 8, 14
_COOPERATIVE, _CLUSTER = 2, 4
_FIRST_HANDLE = 0x1000

Module = namedtuple("Module", "gpu image variables")
Graph = namedtuple("Graph", "steps")
# A green context is `green`. It shares all but its default stream with its GPU's primary one.
Context = namedtuple("Context", "handle gpu default_stream green")


class Stream:
    def __init__(self, gpu, flags):
        self.gpu, self.blocking = gpu, not flags & _NON_BLOCKING
        self.captured = None  # The steps so far, during a capture.
        self.invalidated = False


class Api:
    def __init__(self, caller, version, gpus, memory, builder, executor, forked):
        self._caller, self._version, self._gpus = caller, version, gpus
        self._memory, self._builder, self._executor = memory, builder, executor
        self._forked = forked
        self._objects = []  # By handle. The primary contexts come first.
        for gpu in gpus:
            self._add_context(gpu, green=False)
        self._retained = set()
        self._context_stacks = defaultdict(list)
        self._capturing = []
        self.initialised = False
        self.thread = None
        self.reasons = {}

    def cuInit(self, flags: int):
        require(not self._forked, Result.NOT_INITIALIZED, "forked after cuInit")
        require(self._gpus, Result.NO_DEVICE, "no CUDA-capable device is detected")
        self.initialised = True

    def cuDriverGetVersion(self, out):
        self._caller.write_int(out, self._version)

    def cuGetErrorName(self, result: int, out):
        require(result in list(Result), Result.INVALID_VALUE, "unknown result")
        self._caller.write_text(out, f"CUDA_ERROR_{Result(result).name}")

    def cuGetErrorString(self, result: int, out):
        self._caller.write_text(out, self.reasons.get(result, "no reason"))

    def cuDeviceGetCount(self, out):
        self._caller.write_int(out, len(self._gpus))

    def cuDeviceGet(self, out, index: int):
        self._caller.write_int(out, self._gpu(index).index)

    def cuDeviceGetName(self, out, size: int, index: int):
        self._caller.write(out, self._gpu(index).name.encode()[: size - 1] + b"\0")

    def cuDeviceGetAttribute(self, out, attribute: int, index: int):
        self._caller.write_int(out, self._gpu(index).attribute(attribute, self._version))

    def cuDevicePrimaryCtxRetain(self, out, index: int):
        self._retained.add(_FIRST_HANDLE + self._gpu(index).index)
        self._caller.write_word(out, _FIRST_HANDLE + index)
        return {"retained": index}

    def cuCtxGetCurrent(self, out):
        context = self.current_context()
        self._caller.write_word(out, context.handle if context else 0)

    def cuCtxGetDevice(self, out):
        self._caller.write_int(out, self._context().index)

    def cuCtxPushCurrent_v2(self, context):
        require(context in self._retained, Result.INVALID_CONTEXT, "not a retained context")
        self._context_stacks[self.thread].append(self._objects[context - _FIRST_HANDLE])

    def cuCtxPopCurrent_v2(self, out):
        if out:
            self.cuCtxGetCurrent(out)
        self._context()
        self._context_stacks[self.thread].pop()

    def cuCtxSynchronize(self):
        self._context()
        self._forbid_capture()

    def cuGreenCtxCreate(self, out, resources, index: int, flags: int):
        """Ignores the resources: it may use the whole GPU."""
        self._caller.write_word(out, self._add_context(self._gpu(index), green=True).handle)

    def cuCtxFromGreenCtx(self, out, handle):
        require(self._find(handle, Context).green, Result.INVALID_CONTEXT, "not a green context")
        self._retained.add(handle)
        self._caller.write_word(out, handle)

    def cuStreamGetGreenCtx(self, stream, out):
        require(stream in _DEFAULT_STREAMS, Result.INVALID_VALUE, "only for the default streams")
        self._context()
        context = self.current_context()
        self._caller.write_word(out, context.handle if context.green else 0)

    def cuModuleLoadData(self, out, address):
        gpu = self._context()
        self._forbid_capture()
        image = read_image(
            lambda offset, size: self._caller.read(address + offset, size),
            lambda: self._caller.read_text(address),
        )
        check_loadable(image, gpu, self._version)
        variables = {}
        for symbol, initial in image.variables.items():
            variables[symbol] = self._memory.allocate(gpu.index, len(initial))
            self._memory.write(variables[symbol], initial)
        self._give(out, Module(gpu, image, variables))
        return {"target": f"{'compute' if image.is_ptx else 'sm'}_{image.capability}{image.suffix}"}

    def cuModuleGetFunction(self, out, handle, name):
        module, symbol = self._find(handle, Module), self._caller.read_text(name)
        require(symbol in module.image.kernels, Result.NOT_FOUND, f"the image has no {symbol}")
        self._give(
            out, Function(module.gpu, symbol, module.image.kernels[symbol], module.variables)
        )

    def cuModuleGetGlobal_v2(self, out, size_out, handle, name):
        module, symbol = self._find_here(handle, Module), self._caller.read_text(name)
        require(symbol in module.variables, Result.NOT_FOUND, f"the image has no {symbol}")
        self._caller.write_word(out, module.variables[symbol])
        self._caller.write_word(size_out, len(module.image.variables[symbol]))
        return {"symbol": symbol, "address": module.variables[symbol]}

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, handle, threads: int, shared_bytes):
        self._caller.write_int(out, self._find_here(handle, Function).resident_blocks(threads))

    def cuFuncGetAttribute(self, out, attribute: int, handle):
        require(attribute == _STATIC_SHARED_BYTES, Result.INVALID_VALUE, "unknown attribute")
        self._caller.write_int(out, self._find(handle, Function).kernel.static_shared_bytes)

    def cuFuncSetAttribute(self, handle, attribute: int, value: int):
        if attribute == _LARGE_CLUSTERS:
            self._find(handle, Function).allows_large_clusters = bool(value)
            return
        require(attribute == _MAX_DYNAMIC_SHARED_BYTES, Result.INVALID_VALUE, "unknown attribute")
        self._find(handle, Function).allow_dynamic_shared(value)

    def cuLaunchKernel(
        self, handle, gx: int, gy: int, gz: int, bx: int, by: int, bz: int,
        shared_bytes: int, stream, parameters, extra,
    ):  # fmt: skip
        require(not extra, Result.INVALID_VALUE, "the test driver takes no `extra`")
        return self._launch(handle, (gx, gy, gz), (bx, by, bz), shared_bytes, stream, parameters)

    def cuLaunchCooperativeKernel(
        self, handle, gx: int, gy: int, gz: int, bx: int, by: int, bz: int,
        shared_bytes: int, stream, parameters,
    ):  # fmt: skip
        shape = (gx, gy, gz), (bx, by, bz), shared_bytes
        return self._launch(handle, *shape, stream, parameters, cooperative=True)

    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        *sizes, stream, address, count = struct.unpack("7I2QI", self._caller.read(config, 52))
        attributes = struct.iter_unpack("I4x3I52x", self._caller.read(address, 72 * count))
        values = {number: value for number, *value in attributes}
        require(set(values) <= {_COOPERATIVE, _CLUSTER}, Result.INVALID_VALUE, "unknown attribute")
        options = bool(values.get(_COOPERATIVE, [0])[0]), values.get(_CLUSTER)
        return self._launch(handle, sizes[:3], sizes[3:6], sizes[6], stream, parameters, *options)

    def _launch(
        self, handle, grid, block, shared_bytes, stream, parameters, cooperative=False, cluster=None
    ):
        """Blocks still run one by one, so a kernel cannot wait for another block."""
        function = self._find_here(handle, Function)
        function.check_launch(grid, block, shared_bytes)
        function.check_options(grid, block, cooperative, cluster)
        sizes = function.kernel.parameter_sizes
        require(parameters or not sizes, Result.INVALID_VALUE, "the arguments are missing")
        addresses = self._caller.read_words(parameters, len(sizes))
        require(all(addresses), Result.INVALID_VALUE, f"the kernel has {len(sizes)} parameters")
        arguments = list(map(self._caller.read, addresses, sizes))
        if function.library is None:
            function.library, used = self._builder.library_for(function.symbol, function.variables)
            function.variables = {symbol: function.variables[symbol] for symbol in used}
        self._queue(
            stream, lambda: self._executor.run(function, grid, block, shared_bytes, arguments)
        )
        options = {"cooperative": cooperative, "cluster": cluster}
        return {
            "kernel": function.symbol,
            "grid": grid,
            "block": block,
            "stream": stream,
            **options,
        }

    def cuMemAlloc_v2(self, out, size):
        self._forbid_capture()
        self._caller.write_word(out, self._memory.allocate(self._context().index, size))
        return {"size": size}

    def cuMemFree_v2(self, address):
        self._forbid_capture()
        self._memory.free(address)

    def cuMemAllocAsync(self, out, size, stream):
        address = self._memory.allocate(self._context().index, size)
        self._queue(stream, lambda: self._memory.poison(address, size))
        self._caller.write_word(out, address)
        return {"size": size, "stream": stream}

    def cuMemFreeAsync(self, address, stream):
        if self._stream(stream).captured is None:  # Otherwise the graph keeps it.
            self._memory.free(address)
        return {"stream": stream}

    def cuMemcpyHtoD_v2(self, target, source, size):
        self._forbid_capture()
        self._memory.write(target, self._caller.read(source, size))

    def cuMemcpyDtoH_v2(self, target, source, size):
        self._forbid_capture()
        self._caller.write(target, self._memory.read(source, size))

    def cuStreamCreate(self, out, flags: int):
        self._give(out, Stream(self._context(), flags))

    def cuStreamSynchronize(self, stream):
        if self._stream(stream).captured is not None:
            self._forbid_capture()

    def cuStreamIsCapturing(self, stream, out):
        self._caller.write_int(out, self._stream(stream).captured is not None)

    def cuStreamBeginCapture_v2(self, handle, mode: int):
        """Also takes the default stream, where ops run when no framework supplies another."""
        stream = self._stream(handle)
        stream.captured, stream.invalidated = [], False
        self._capturing.append(stream)

    def cuStreamEndCapture(self, handle, out):
        stream = self._stream(handle)
        steps, stream.captured = stream.captured, None
        self._capturing.remove(stream)
        require(not stream.invalidated, Result.STREAM_CAPTURE_INVALIDATED, "a call broke it")
        self._give(out, Graph(steps))

    def cuGraphLaunch(self, graph, stream):
        """Takes the captured graph itself, with no instantiation."""
        for step in self._find(graph, Graph).steps:
            self._queue(stream, step)

    def current_context(self):
        stack = self._context_stacks[self.thread]
        return stack[-1] if stack else None

    def _gpu(self, index):
        require(index < len(self._gpus), Result.INVALID_DEVICE, "invalid device ordinal")
        return self._gpus[index]

    def _context(self):
        context = self.current_context()
        require(context, Result.INVALID_CONTEXT, "this thread has no current context")
        return context.gpu

    def _add_context(self, gpu, green):
        handle = _FIRST_HANDLE + len(self._objects)
        self._objects.append(Context(handle, gpu, Stream(gpu, _NON_BLOCKING), green))
        return self._objects[-1]

    def _give(self, out, thing):
        self._caller.write_word(out, _FIRST_HANDLE + len(self._objects))
        self._objects.append(thing)

    def _find(self, handle, kind):
        index = handle - _FIRST_HANDLE
        known = 0 <= index < len(self._objects) and isinstance(self._objects[index], kind)
        require(known, Result.INVALID_HANDLE, f"{handle:#x} is no {kind.__name__}")
        return self._objects[index]

    def _find_here(self, handle, kind):
        thing, current = self._find(handle, kind), self._context()
        reason = f"a {kind.__name__} of GPU {thing.gpu.index} is used on GPU {current.index}"
        require(thing.gpu is current, Result.INVALID_HANDLE, reason)
        return thing

    def _stream(self, handle):
        if handle not in _DEFAULT_STREAMS:
            return self._find_here(handle, Stream)
        if any(stream.blocking and stream.gpu is self._context() for stream in self._capturing):
            self._forbid_capture(Result.STREAM_CAPTURE_IMPLICIT)
        self._context()
        return self.current_context().default_stream

    def _queue(self, handle, step):
        captured = self._stream(handle).captured
        if captured is None:
            step()
        else:
            captured.append(step)

    def _forbid_capture(self, result=Result.STREAM_CAPTURE_UNSUPPORTED):
        """Every capture is in the strictest mode, the global one, as PyTorch's are by default."""
        for stream in self._capturing:
            stream.invalidated = True
        if self._capturing:
            raise DriverError(result, "not permitted while a stream is being captured")
