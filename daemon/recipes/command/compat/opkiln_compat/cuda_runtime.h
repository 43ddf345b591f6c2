// CUDA 13 has only the newer names of these functions.
#pragma once

#define cudaThreadSynchronize cudaDeviceSynchronize
#define cudaThreadExit cudaDeviceReset
