// It includes no system header, so opkiln builds it with no compiler on the machine.
#include <opkiln/op.h>

/// Replaces each row of a float32 matrix by its exponential moving average.
extern "C" void smooth(const opkiln::Context& context, opkiln::Tensor& rows, float decay = 0.9F) {
  if (rows.dtype != opkiln::k_float32 || rows.ndim != 2 || rows.device.is_cuda()) {
    return context.fail(opkiln::Failure::type, "rows must be a float32 matrix on the CPU");
  }
  context.parallel_for(rows.shape[0], [&](long row, int) {
    float* values = static_cast<float*>(rows.data) + row * rows.strides[0];
    float average = 0;
    for (long column = 0; column < rows.shape[1]; ++column) {
      float& value = values[column * rows.strides[1]];
      value = average = decay * average + (1 - decay) * value;
    }
  });
}

/// Counts the values above a limit.
extern "C" long count_above(const float* values, long size, float limit) {
  long count = 0;
  for (long index = 0; index < size; ++index) {
    count += values[index] > limit;
  }
  return count;
}
