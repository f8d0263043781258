/* The short codes that stand in a log for checksums and norms, as ../summaries.py makes them. */
#include <math.h>

#include "tensors.h"

/* As `mark` of ../gradient_marks.py. */
EXPORT void tracker_mark_2(const uint64_t *digests, const double *norms, const char *present,
                           int64_t count, uint16_t *marks) {
    for (int64_t t = 0; t < count; t++)
        marks[t] = !present[t] ? 0 : !norms[t] ? 1 : !isfinite(norms[t]) ? 2 : 3 + digests[t] % 65521;
}

/* As `code_of` of ../../norm_codes.py. `room` is the number of norms and of codes. */
EXPORT void tracker_encode_2(const int64_t *positions, int64_t count, const double *norms,
                             double divisor, uint16_t *codes, int64_t room) {
    for (int64_t t = 0; t < count; t++) {
        if ((uint64_t)positions[t] >= (uint64_t)room) continue;
        double norm = fabs(norms[positions[t]] / divisor), code = log2(norm) * 512 + 32768.5;
        codes[positions[t]] = !norm ? 1 : !isfinite(norm) ? 2 : code > 65535 ? 65535 : code > 3 ? code : 3;
    }
}
