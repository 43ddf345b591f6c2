// Calls a stub with every argument register in use, through a resolver that overwrites them all.
// It needs no library, so that it also runs for another processor.
#if defined(__AVX512F__)
constexpr int k_lanes = 16;
#elif defined(__AVX__)
constexpr int k_lanes = 8;
#else
constexpr int k_lanes = 4;
#endif

using Vector = float __attribute__((vector_size(4 * k_lanes)));

struct Sums {
  long integers;
  float lanes;
  long unused[2];  // So that the caller passes its address.
};

extern "C" Sums stub(long, long, long, long, long, long, long, long, long, Vector, Vector, Vector,
                     Vector, Vector, Vector, Vector, Vector, Vector);

namespace {

int resolved = 0;

Sums weigh(long a, long b, long c, long d, long e, long f, long g, long h, long i, Vector p,
           Vector q, Vector r, Vector s, Vector t, Vector u, Vector v, Vector w, Vector x) {
  const Vector sum = p + 2 * q + 3 * r + 4 * s + 5 * t + 6 * u + 7 * v + 8 * w + 9 * x;
  Sums sums{a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i, 0, {}};
  for (int lane = 0; lane < k_lanes; ++lane) {
    sums.lanes += sum[lane];
  }
  return sums;
}

bool is_passed_whole() {
  const Vector one = Vector{} + 1;
  const Sums sums = stub(1, 2, 3, 4, 5, 6, 7, 8, 9, one, 2 * one, 3 * one, 4 * one, 5 * one,
                         6 * one, 7 * one, 8 * one, 9 * one);
  return sums.integers == 285 && sums.lanes == 285 * k_lanes;
}

}  // namespace

extern "C" void overwrite_arguments();
extern "C" [[noreturn]] void leave(int status);

extern "C" void* opkiln_lazy_resolve(void** slot) {
  ++resolved;
  *slot = reinterpret_cast<void*>(&weigh);
  overwrite_arguments();
  return reinterpret_cast<void*>(&weigh);
}

extern "C" void run() {
  const bool is_first_whole = is_passed_whole();
  leave(is_first_whole && is_passed_whole() && resolved == 1 ? 42 : 1);
}
