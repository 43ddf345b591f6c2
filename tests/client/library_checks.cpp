// The C and C++ interfaces, as a program that links libopkiln sees them. test_library.py runs it
// on the simulator, with the folder of the test ops as its working directory.
#include <dlfcn.h>

#include <opkiln/opkiln.hpp>

#include "tests/support/catch.hpp"

namespace {

using opkiln::Arg;
using opkiln::Op;

template <class Action>
void check_refused(opkiln_status status, const std::string& words, const Action& action) {
  try {
    action();
    FAIL("nothing was thrown");
  } catch (const opkiln::Error& error) {
    CHECK(error.status() == status);
    CHECK_THAT(error.what(), mentions(words));
  }
}

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  REQUIRE(reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0);
}

}  // namespace

TEST_CASE("calls take vectors, lists, names and null, and give results") {
  const Op op("probe.cpp");
  std::vector<float> x{1, 2, 3};
  op.call("scale", x, 2);
  op.call("scale", x, Arg::named("a", 10), Arg::named("n", x.size()));
  CHECK(x == std::vector<float>{20, 40, 30});
  CHECK(op.call<double>("first", nullptr) == -1);
  CHECK(op.call<long>("count", Arg::list({x, nullptr, Arg::tensor(x.data(), {2, 1})})) == 105);
  CHECK(op.call<unsigned long>("echo_uint64", ~0UL) == ~0UL);
  CHECK(op.call<int>("echo_int8", -128) == -128);
  CHECK(op.call<bool>("echo_bool", true));
}

TEST_CASE("wrong calls are refused") {
  const Op op("probe.cpp");
  const std::vector<float> constant{1};
  std::vector<double> doubles{1};
  check_refused(OPKILN_VALUE_ERROR, "'x' is read-only", [&] { op.call("scale", constant, 1); });
  check_refused(OPKILN_TYPE_ERROR, "dtype float32", [&] { op.call("scale", doubles, 1); });
  check_refused(OPKILN_VALUE_ERROR, "out of range", [&] { op.call("echo_uint8", -1); });
  check_refused(OPKILN_VALUE_ERROR, "no function 'absent'", [&] { op.call("absent"); });
  check_refused(OPKILN_VALUE_ERROR, "no valid shape",
                [&] { op.call("first", Arg::tensor(doubles.data(), {-1})); });
  check_refused(OPKILN_ERROR, "3 is wrong", [&] { op.call("refuse", 3); });
  check_refused(OPKILN_ERROR, "cpu_adam", [] { Op("no_such_op"); });
}

TEST_CASE("load options reach the compiler") {
  const Op op("inline.cpp", {.source = "extern \"C\" int sum() { return A + B; }",
                             .defines = {{"A", "40"}},
                             .flags = {"-DB=2"}});
  CHECK(op.call<int>("sum") == 42);
}

TEST_CASE("the C interface checks its pointers and lists functions") {
  opkiln_op* op = nullptr;
  const opkiln_load_options unsized{};
  CHECK(opkiln_load(nullptr, nullptr, &op) == OPKILN_VALUE_ERROR);
  CHECK(opkiln_load("probe.cpp", &unsized, &op) == OPKILN_VALUE_ERROR);
  CHECK(opkiln_call(op, "scale", nullptr, 0, nullptr, nullptr) == OPKILN_VALUE_ERROR);
  REQUIRE(opkiln_load("probe.cpp", nullptr, &op) == OPKILN_OK);
  CHECK(opkiln_call(op, "scale", nullptr, 2, nullptr, nullptr) == OPKILN_VALUE_ERROR);
  CHECK(std::string(opkiln_last_error()) == "`arguments` must not be NULL");
  CHECK(std::string(opkiln_function_name(op, 0)) == "scale");
  CHECK(opkiln_function_name(op, 1000) == nullptr);
  CHECK(std::string(opkiln_version()) == OPKILN_VERSION);
  opkiln_release(op);
}

TEST_CASE("kernels are launched") {
  void* context = nullptr;
  void* stream = nullptr;
  float* memory = nullptr;
  std::vector<float> result(4);
  call_driver("cuInit", 0L);
  call_driver("cuDevicePrimaryCtxRetain", &context, 0L);
  call_driver("cuCtxPushCurrent_v2", context);
  call_driver("cuStreamCreate", &stream, 0L);
  call_driver("cuMemAlloc_v2", &memory, 16L);

  const Op op = Op("./launcher").on_stream(stream);
  const Arg x = Arg::tensor(memory, {4}, {opkiln::Device::k_cuda, 0});
  op.launch("fill<float, 4>", {{2}, {2}}, x);
  op.call("add_twelve", x, 3);

  call_driver("cuStreamSynchronize", stream);
  call_driver("cuMemcpyDtoH_v2", result.data(), memory, 16L);
  CHECK(result == std::vector<float>{16, 16, 16, 4});
}
