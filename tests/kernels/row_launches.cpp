// Runs the row ops' choice of kernels against a Context that only takes notes.
#include "kernels/norms/gpu.h"
#include "kernels/softmax/gpu.h"

namespace {

using namespace opkiln;
using namespace opkiln::norm;

struct Recorder : Context {
  char* text;
};

bool record(const Context* context, const char* kernel, const LaunchShape* shape,
            const void* const* /*arguments*/, const u32* /*sizes*/, i32 /*count*/) {
  char*& text = const_cast<Recorder*>(static_cast<const Recorder*>(context))->text;
  const u32 threads = shape->block.x * shape->block.y;
  const bool fits = threads % 32 == 0 && threads <= 1024 && shape->grid.y <= 65535 &&
                    shape->shared_bytes + 768 <= static_cast<u32>(context->gpu.max_shared_bytes);
  for (const char* from = fits ? kernel : "a launch beyond the limits"; *from != '\0'; ++from) {
    *text++ = *from;
  }
  *text++ = '\n';
  return true;
}

void* pretend_workspace(const Context* /*context*/, u64 /*bytes*/) {
  static char byte;
  return &byte;
}

alignas(16) char memory[32];

Recorder recorder(unsigned char* text, int max_shared_bytes) {
  Recorder context{};
  context.gpu = {90, 132, max_shared_bytes, 2048};
  context.launch_fn = record;
  context.workspace_fn = pretend_workspace;
  context.text = reinterpret_cast<char*>(text);
  return context;
}

}  // namespace

/// Writes a line for each launch, for every mix of types, and returns the length of the text.
extern "C" long launches(unsigned char* text, bool centered, long rows, int width, bool aligned,
                         int max_shared_bytes) {
  Recorder context = recorder(text, max_shared_bytes);
  const auto array = [&](int type) {
    return type == 4 ? Array{} : Array{memory + (aligned ? 0 : 8), static_cast<Type>(type)};
  };
  for (int types = 0; types < 4 * 4 * 5 * 5; ++types) {
    const Array x = array(types % 4);
    const Array y = array(types / 4 % 4);
    const Array weight = array(types / 16 % 5);
    const Array bias = array(centered ? types / 80 : 4);
    const bool float64 = x.type == Type::float64 || y.type == Type::float64 ||
                         weight.type == Type::float64 || bias.type == Type::float64;
    const Affinity plain{rows, 1, 0, centered};
    const gpu::Launcher launcher(context, float64, false);
    launcher.forward({x, y, {}, {}, weight, bias, rows, width, 0, {}, {}, plain});
    launcher.backward(
        {y, x, {}, {}, weight, bias, x, weight, bias, rows, width, false, {}, {}, plain, {}});
    launcher.backward_from_either(
        {y, y, {}, {}, weight, bias, x, weight, bias, rows, width, true, {}, {}, plain, {}}, x,
        {weight, bias, width, 0, nullptr, 0});

    // The second type stands for the sum's here.
    const gpu::Launcher fused(context, float64, true);
    for (int type = 0; type < 3; ++type) {
      const Array out = array(type);
      fused.forward({x, out, {}, {}, weight, bias, rows, width, 0, y, y, plain});
      fused.backward(
          {out, y, {}, {}, weight, bias, x, weight, x, rows, width, false, y, y, plain, {}});
    }
  }
  return context.text - reinterpret_cast<char*>(text);
}

extern "C" long softmax_launches(unsigned char* text, long rows, int width, bool aligned) {
  Recorder context = recorder(text, 48 << 10);
  for (int type = 0; type < 4; ++type) {
    const Array x{memory + (aligned ? 0 : 8), static_cast<Type>(type)};
    softmax::gpu::forward(context, {x, x, rows, width, 1, 1, {}});
    softmax::gpu::backward(context, {x, x, x, rows, width, 1});
  }
  return context.text - reinterpret_cast<char*>(text);
}
