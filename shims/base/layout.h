/* Everything the shim shares with Python. tests/shims/base/test_layout.py compares the two. */
#pragma once
#include <stdatomic.h>
#include <stdint.h>

/* The service pipe: checkpoint/driver/protocol.py. */
enum { COMMAND_SIZE = 2064, REPLY_SIZE = 8 };
enum { TIMEOUT_OFFSET = 8 }; /* of a lock, in milliseconds; 0: none */
enum { OP_GET_STATE = 1, OP_ACTION = 2, OP_TOGGLE = 3, OP_HANDSHAKE = 6 };
enum { ACTION_LOCK, ACTION_CHECKPOINT, ACTION_RESTORE, ACTION_UNLOCK };
enum { STATE_RUNNING, STATE_LOCKED, STATE_CHECKPOINTED, STATE_UNKNOWN = 1000 };
enum { RESULT_OUT_OF_MEMORY = 2, RESULT_OPERATING_SYSTEM = 304, RESULT_WRONG_STATE = 401 };
enum { RESULT_INVALID_VALUE = 1, RESULT_NOT_READY = 600, RESULT_NOT_SUPPORTED = 801 };
enum { RESULT_UNKNOWN = 999 };

/* A message for the shim rides in the unused tail of a get-state: checkpoint/shim/channel.py. */
#define CONTROL_MAGIC "ckptscope1"
#define CONTROL_REPLY_MAGIC "ckptscope2"
#define CONTROL_MORE "+"
enum { CONTROL_OFFSET = 16 };
struct page_header {
    uint64_t length, offset; /* of the whole reply, and of this page in it */
};

/* Records: tracer/capture/records.py. */
enum { KIND_IOCTL = 1, KIND_MMAP, KIND_MUNMAP, KIND_READ, KIND_WRITE, KIND_COPY };
/* A step of the direct path, named by the row's `request`. */
enum { KIND_STEP = 8 };
enum { STEP_DIGEST = 1, STEP_TRANSFER = 3, STEP_UNMAP, STEP_MAP, STEP_VERIFY = 7 };
enum { STEP_UNSHARE = 9, STEP_EXPORT, STEP_IMPORT, STEP_STORE };
enum {
    FLAG_UNFINISHED = 1,
    FLAG_ASSUMED_ARG = 2,
    FLAG_ASSUMED_PARAMS = 4,
    FLAG_UNREADABLE = 8,
    FLAG_STAGING = 16,
    FLAG_ACCELERATED = 32,
    FLAG_REUSED = 64,
    FLAG_TO_STAGING = 128,
    FLAG_STORE = 256,
};
enum {
    TAG_ARG_IN = 1,
    TAG_ARG_OUT,
    TAG_PARAMS_IN,
    TAG_PARAMS_OUT,
    TAG_DATA,
    TAG_POINTED_IN,
    TAG_POINTED_OUT,
    TAG_STACK,
};

struct row {
    _Atomic uint32_t size; /* in a segment: of the row and its parts together */
    _Atomic uint16_t kind; /* stored last: 0 means that the row is still being written */
    _Atomic uint16_t flags;
    uint32_t pid, tid;
    uint64_t start_ns, end_ns;
    int64_t ret;
    int32_t error, fd;
    uint32_t path, request;
    uint64_t addr, length, offset;
    uint32_t prot, map_flags;
    uint32_t head[4];
};

struct part {
    uint32_t tag, length;
};

/* A TAG_STACK part is the first of its row, and holds a caller and then words: tracer/sites.py. */
struct caller {
    uint64_t return_address, sp, fp;
};

struct stack_word {
    uint64_t address, value;
};

/* One process's recording: tracer/segments.py. These kinds end up in the description. */
#define SEGMENT_MAGIC "CKPTSEGM"
enum { SEGMENT_VERSION = 1 };
enum { DESCRIPTION_PATH = 100, DESCRIPTION_COMMAND, DESCRIPTION_MODULE };
enum { TAG_BUILD_ID = 100 };

struct segment_header {
    char magic[8];
    uint32_t version, pid;
    _Atomic uint64_t tail;     /* where the next row goes, or the one before it */
    _Atomic uint64_t reserved; /* bytes of the file that have disk blocks */
    _Atomic uint64_t dropped;
};

/* Lengths that a call does not state: tracer/sizes.py. Sorted by kind, then key. */
#define SIZES_FILE "sizes-1"
enum { SIZE_OF_CLASS = 1, SIZE_OF_UVM, SIZE_OF_POINTED };

struct size_entry {
    uint32_t kind, key, size;
    uint32_t pointer_offset, count_offset, count_size, element_size;
};

/* What the direct path has taken off the GPU, for `image`. The header is followed by its regions.
 */
enum { AWAY_TABLE_VERSION = 1 };

struct away_table {
    uint32_t version, regions;
    uint64_t places; /* the address that the chunks' places count from; 0: they are in a store */
    uint64_t patches, patches_length;
};

struct away_region {
    uint64_t gpu_address, length;
    uint64_t chunks; /* the address of a `struct chunk` for each 2 MiB */
};

/* Its bytes follow, padded to a multiple of 8. Later patches win. */
struct patch {
    uint64_t gpu_address, length;
};
