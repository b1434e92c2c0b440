// The tests substitute portable intrinsics here, to run the kernels that their CPU cannot.
#pragma once

#ifdef QLX_EMULATED_INTRINSICS
#include QLX_EMULATED_INTRINSICS
#else
#include <immintrin.h>
#endif
