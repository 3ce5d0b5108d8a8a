// All that the portable kernels need of a vendor: warps, barriers, atomics and conversions. The two
// versions define the same names, and NVIDIA's says what each does.
#pragma once

#ifdef __AMDGCN__
#include "common/intrinsics_amd.cuh"
#else
#include "common/intrinsics_nvidia.cuh"
#endif
