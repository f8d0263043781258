/* Each part fills its tables, and chooses its functions for the processor, once. */
#pragma once
#include "tensors.h"

#if defined(__x86_64__)
#define WIDEST(widest, name) \
    (widest == WITH_AVX512 ? avx512_##name : widest == WITH_AVX2 ? avx2_##name : plain_##name)
#else
#define WIDEST(widest, name) ((void)widest, plain_##name)
#endif

SHARED void prepare_checksums(enum extension widest);
SHARED void prepare_projections(enum extension widest);
SHARED void prepare_sketches(enum extension widest, const int64_t *rates);
