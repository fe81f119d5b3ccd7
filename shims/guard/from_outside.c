/* The guard's survey for checkpoint/admission/imports.py. This is no part of the shim. */
#include <string.h>

#include "base/sys.h"
#include "guard/survey.h"

/* Returns the bytes that the process has imported. Unless `failure` is then empty, there may be
 * more, and more neighbours. */
EXPORT uint64_t imported_bytes(uint32_t pid, char failure[static REASON_ROOM],
                               struct neighbours *neighbours) {
    struct survey survey;
    survey_neighbours(&survey, pid, neighbours);
    memcpy(failure, survey.failure, REASON_ROOM);
    return survey_imported(&survey);
}
