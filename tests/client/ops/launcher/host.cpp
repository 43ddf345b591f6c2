#include <opkiln/launch.h>

using namespace opkiln;

/// Adds 12 to the n elements of y, by way of a workspace.
extern "C" void add_twelve(const Context& context, float* y, u32 n) {
  auto* fours = static_cast<float*>(context.workspace(n * sizeof(float)));
  const LaunchShape shape{{1}, {n}};
  if (fours != nullptr && context.launch("fill<float, 4>", shape, fours)) {
    context.launch("saxpy", shape, fours, y, i64{n}, 3.0F);
  }
}

extern "C" void apply_affine(const Context& context, float* x, u32 n, float scale, float shift) {
  const float affine[] = {scale, shift};
  context.launch("apply", {{1}, {n}}, x, affine);
}

extern "C" void launch_wrongly(const Context& context, float* x, int mistake) {
  if (mistake == 0) {
    context.launch("saxpy", {}, x, x, 1, 1.0F);
  } else if (mistake == 1) {
    context.launch("saxpy", {}, x, x);
  } else {
    context.launch("absent", {}, x);
  }
}

/// Writes the device index, the stream, the capability and the most shared memory.
extern "C" void report_gpu(const Context& context, const Tensor&, i64* out) {
  out[0] = context.device.index;
  out[1] = reinterpret_cast<i64>(context.stream);
  out[2] = context.gpu.capability;
  out[3] = context.gpu.max_shared_bytes;
}

extern "C" float read_on_host(const float* x) { return x[0]; }

extern "C" void negate_in_clusters(const opkiln::Context& context, float* x) {
  opkiln::launch(context, "inner::negate", {{3}, {2}}, {true, {3}}, x);
}

extern "C" void add_twelve_times(const Context& context, const float* x, float* y, u32 n) {
  context.launch("saxpy", {{1}, {n}}, x, y, i64{n}, 12.0F);
}
