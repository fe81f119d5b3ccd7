/* What the parts of the stand-in's driver API share. Its faults:
 *   fail-call-NAME;   that function fails, with 2 if the fault "as-oom" is there too, or else 999
 *   capturing         a graph capture is under way, so a thread that is not relaxed gets 900
 *   flip-on-the-way   each asynchronous copy of a whole chunk to the GPU changes one bit
 *   green             the current context is a green one
 *   no-jit            PTX with the direct path's kernels does not compile
 * The world's file "fail-nth" makes that call of the service thread's fail, counted from when the
 * number last changed. */
#pragma once
#include "standin.h"

enum { INVALID_CONTEXT = 201, NOT_SUPPORTED_CALL = 801, CAPTURING = 900, UNKNOWN_ERROR = 999 };
enum { MAX_DEVICES = 2, MAX_CONTEXTS = 8 };

/* Calls run one at a time, and only while the process runs: but the lock lets the service thread
 * through, as the real one does. `begin_call` returns the failure that a fault asks for. */
int begin_call(const char *name);
void end_call(int *result);
#define CALL_AS(name)                                                  \
    __attribute__((cleanup(end_call))) int failure = begin_call(name); \
    if (failure) return failure
#define CALL CALL_AS(__func__)

void await_calls(void); /* that began before the lock */
void reset_calls(void);

/* As the real copies do, this looks an address up first, and only then waits for the lock. The
 * fault "hold-lookup" keeps a thread of the program's between the two. */
#define CALL_ON(address)                                                                    \
    long found = look_up(address);                                                          \
    if (found < 0) return INVALID;                                                          \
    if (!on_service_thread()) hold("hold-lookup");                                          \
    CALL;                                                                                   \
    if (found != look_up(address)) abort() /* the real one would use a freed description */

bool on_service_thread(void);

/* Defines an exported function in the real driver's way: a stub that passes on the arguments that
 * are on the stack, here always eight, and calls through a table. */
#if defined(__x86_64__) && !defined(PLAIN_FUNCTIONS)
#define STUB(name, ...)                                                                      \
    static int do_##name(__VA_ARGS__);                                                       \
    __attribute__((used, visibility("hidden"))) void *slot_##name = do_##name;               \
    __asm__(".pushsection .text\n.globl " #name "\n.type " #name ", @function\n" #name       \
            ":\nsub $8, %rsp\ncmpl $0x321cba00, slot_" #name "(%rip)\n"                      \
            ".rept 8\npush 72(%rsp)\n.endr\ncall *slot_" #name "(%rip)\nadd $72, %rsp\nret\n" \
            ".size " #name ", .-" #name "\n.popsection");                                    \
    static int do_##name(__VA_ARGS__)
#else
#define STUB(name, ...)                                      \
    int name(__VA_ARGS__) __attribute__((alias("do_" #name))); \
    static int do_##name(__VA_ARGS__)
#endif
#define UNUSED __attribute__((unused))

#define EACH(item, array) \
    for (__typeof__(&*array) item = array; item < array + sizeof array / sizeof *array; item++)

/* contexts.c */
struct context {
    int device, references;
    uint64_t id;
    unsigned flags;
};
extern __thread struct context *current_context;
unsigned number_of(const struct context *context);
void reset_contexts(void);
bool has_had_context(void);

/* memory.c */
enum { ON_DEVICE = 1 };
struct properties {
    int type, handle_types, location_type, device;
    uint64_t rest[2];
};
struct physical {
    char *base;
    size_t length;
    unsigned handles, mappings;
    struct properties properties;
};
/* Moves memory, with its contents and its mappings, into a file, or with -1 out of it again. */
void rehome(char *base, size_t length, int file);
uint64_t add_physical(char *base, size_t length, const struct properties *properties);
int allocate(char **base, size_t length);
/* Tells apart the mappings that have been at an address. 0: it is no reserved address, and -1: it
 * is, but nothing is mapped there. */
long look_up(const void *address);
int create_physical(uint64_t *handle, size_t length);
struct physical *physical_at(uint64_t handle); /* NULL if there is no such handle */
void reset_memory(void);
bool is_pinned(const void *start, size_t length);

/* sharing.c */
void note_free(char *base);
void end_exports(void);
bool end_import(char *base); /* false if it is none */
int result_of_restoring_imports(void);
void reset_sharing(void);

/* kernels.c */
const void *direct_module(const char *image);
const void *direct_kernel(const void *module, const char *name);
int queue_kernel(const void *kernel, unsigned width, unsigned height, void *stream,
                 void **arguments);
bool is_direct_kernel(const void *kernel);

/* streams.c */
struct operation {
    void (*run)(const struct operation *);
    char *to;
    const char *from;
    size_t length;
    uint64_t more[4];
};
int queue(void *stream, struct operation operation);
bool work_or_events_exist(void);
void reset_streams(void);
void spoil_streams(void);
