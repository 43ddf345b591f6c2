"""The simulated GPUs and their limits."""

from errors import Result, require

DEFAULT_SHARED_BYTES = 48 << 10
_OPT_IN_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}
_RESIDENT_THREADS = {75: 1024, 80: 2048, 86: 1536, 90: 2048, 110: 1536}

# Few, so that small inputs already go round a grid-stride loop.
MULTIPROCESSORS = 4


def _latest(table, capability, oldest):
    return next((table[since] for since in reversed(table) if since <= capability), oldest)


class Gpu:
    def __init__(self, index, capability):
        self.index = index
        self.capability = capability  # 86 for 8.6.
        self.name = f"Simulated GPU {capability / 10}"
        self.max_shared_bytes = _latest(_OPT_IN_SHARED_KIB, capability, 48) << 10
        self.resident_threads = _latest(_RESIDENT_THREADS, capability, 2048)

    def attribute(self, number, driver_version):
        values = {
            16: MULTIPROCESSORS,
            39: self.resident_threads,
            75: self.capability // 10,
            76: self.capability % 10,
            97: self.max_shared_bytes,
        }
        if driver_version >= 11020:
            values[115] = 1  # Memory pools.
        require(number in values, Result.INVALID_VALUE, f"unknown device attribute {number}")
        return values[number]


def visible_gpus(installed, selection):
    """Applies CUDA_VISIBLE_DEVICES, which ends at its first invalid entry, to "8.6,7.5"."""
    capabilities = [int(entry.replace(".", "")) for entry in installed.split(",") if entry]
    if selection is not None:
        chosen = []
        for entry in selection.split(","):
            if not entry.strip().isdigit() or int(entry) >= len(capabilities):
                break
            chosen.append(capabilities[int(entry)])
        capabilities = chosen
    return [Gpu(index, capability) for index, capability in enumerate(capabilities)]
