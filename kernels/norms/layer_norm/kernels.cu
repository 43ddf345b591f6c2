#include "backward.cuh"
#include "forward.cuh"
#include "streaming.cuh"
