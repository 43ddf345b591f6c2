// SwiGLU: silu(gate) * up. Each instantiation is compiled when it is first launched.

template <class T>
__device__ T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

__device__ long element() { return blockIdx.x * static_cast<long>(blockDim.x) + threadIdx.x; }

template <class T>
__global__ void forward(const T* gate, const T* up, T* out, long size) {
  const long at = element();
  if (at < size) {
    out[at] = gate[at] * sigmoid(gate[at]) * up[at];
  }
}

template <class T>
__global__ void backward(const T* grad, const T* gate, const T* up, T* gate_grad, T* up_grad,
                         long size) {
  const long at = element();
  if (at < size) {
    const T open = sigmoid(gate[at]);
    gate_grad[at] = grad[at] * up[at] * open * (1 + gate[at] * (1 - open));
    up_grad[at] = grad[at] * gate[at] * open;
  }
}
