/* Finds the processor's widest vector extension, and prepares each part for it. */
#include "prepare.h"

static enum extension supported(void) {
#if defined(__x86_64__)
    /* Every processor with these two has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? WITH_AVX512 : WITH_AVX2;
#endif
    return PLAIN;
}

/* Call once before measuring. No extension wider than `allowed` is used. */
EXPORT void tracker_prepare_2(enum extension allowed, const int64_t *rates) {
    const enum extension widest = allowed < supported() ? allowed : supported();
    prepare_checksums(widest);
    prepare_projections(widest);
    prepare_sketches(widest, rates);
}
