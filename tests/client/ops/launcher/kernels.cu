/// y += a * x
__global__ void saxpy(const float* x, float* y, long n, float a = 2.0F) {
  const long index = blockIdx.x * static_cast<long>(blockDim.x) + threadIdx.x;
  if (index < n) {
    y[index] += a * x[index];
  }
}

template <class T, int value>
__global__ void fill(T* x) {
  x[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

__global__ void report_shape(int* out) {
  const unsigned sizes[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
  for (int index = 0; index < 6; ++index) {
    out[index] = static_cast<int>(sizes[index]);
  }
}

/// Reverses x through the last n floats of its dynamic shared memory.
__global__ void reverse(float* x, int n, int shared_floats) {
  extern __shared__ float shared[];
  float* staged = shared + shared_floats - n;
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = staged[n - 1 - threadIdx.x];
}

struct Affine {
  float scale;
  float shift;
};

__global__ void apply(float* x, Affine affine) {
  x[threadIdx.x] = affine.scale * x[threadIdx.x] + affine.shift;
}

namespace inner {

__global__ void negate(float* x) { x[threadIdx.x] = -x[threadIdx.x]; }

}  // namespace inner
