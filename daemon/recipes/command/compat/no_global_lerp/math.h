// Since C++20, libstdc++'s <math.h> says `using std::lerp`, which conflicts with the lerp that
// CUDA's samples define and many packages have copied. Here that line names abs, which it declares
// anyway.
#pragma once

#include <cmath>

#pragma push_macro("lerp")
#undef lerp
#define lerp abs
#include_next <math.h>
#pragma pop_macro("lerp")
