// What kernels commonly use without an include, because nvcc's own includes bring it.
#ifndef uint
typedef unsigned int uint;
#endif
