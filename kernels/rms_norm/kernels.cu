#include "norm/backward.cuh"
#include "norm/forward.cuh"
#include "norm/streaming.cuh"
