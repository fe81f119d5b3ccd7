#include "gate/functions.h"

#include "gate/gate.h"
#include "gate/names.h"
#include "gate/stubs.h"

#define MAX_GATED 2048 /* CUDA 13.2 has some 650 */
#define THUNK_BYTES 16
enum { REGISTER_WORDS = 6 };

static struct gated {
    struct stub stub;
    void *target;
    bool is_unknown;
} gated[MAX_GATED];
static size_t count;
static uint64_t (*vet)(uint64_t argument);

/* The trampoline's frame. It begins at the stack pointer, where the target expects its words. */
struct call {
    uint64_t stack[MAX_STACK_WORDS], registers[REGISTER_WORDS];
    uint8_t floats[8][16];
    uint32_t result;
    bool has_entered;
};
_Static_assert(offsetof(struct call, registers) == 256 && offsetof(struct call, floats) == 304 &&
                   offsetof(struct call, result) == 432 && sizeof(struct call) <= 448,
               "the trampoline has these offsets");

/* Returns the function to call. */
__attribute__((used)) static void *begin_call(struct call *call, unsigned index,
                                              const volatile uint64_t *stack) {
    const struct gated *function = &gated[index];
    unsigned words = function->stub.stack_words;
    call->has_entered = gate_enter();
    for (unsigned i = 0; i < words; i++) call->stack[i] = stack[i];
    if (function->is_unknown) {
        for (unsigned i = 0; i < REGISTER_WORDS; i++) call->registers[i] = vet(call->registers[i]);
        for (unsigned i = 0; i < words; i++) call->stack[i] = vet(call->stack[i]);
    }
    return function->target;
}

__attribute__((used)) static void end_call(const struct call *call) {
    if (call->has_entered) gate_leave();
}

/* Each function has a thunk, which names it to the one trampoline. That has a frame of its own, so
 * that debuggers and exceptions can unwind it. */
extern const char gate_thunks[] __attribute__((visibility("hidden")));
#define QUOTED(text) #text
#define NUMBER(macro) QUOTED(macro)
/* clang-format off */
#if defined(__x86_64__)
__asm__(".pushsection .text\n"
        ".balign " NUMBER(THUNK_BYTES) "\n"
        "gate_thunks:\n"
        ".cfi_startproc\n"
        ".set .Lindex, 0\n"
        ".rept " NUMBER(MAX_GATED) "\n"
        "    endbr64\n"
        "    mov $.Lindex, %r11d\n"
        "    jmp gate_trampoline\n"
        "    .balign " NUMBER(THUNK_BYTES) "\n"
        "    .set .Lindex, .Lindex + 1\n"
        ".endr\n"
        "gate_trampoline:\n"
        "    push %rbp\n"
        "    .cfi_def_cfa_offset 16\n"
        "    .cfi_offset %rbp, -16\n"
        "    mov %rsp, %rbp\n"
        "    .cfi_def_cfa_register %rbp\n"
        "    sub $448, %rsp\n"
        "    .set .Lat, 256\n"
        "    .irp name, rdi, rsi, rdx, rcx, r8, r9\n"
        "        mov %\\name, .Lat(%rsp)\n"
        "        .set .Lat, .Lat + 8\n"
        "    .endr\n"
        "    .irp n, 0, 1, 2, 3, 4, 5, 6, 7\n"
        "        movups %xmm\\n, 304 + 16 * \\n(%rsp)\n"
        "    .endr\n"
        "    mov %rsp, %rdi\n"
        "    mov %r11d, %esi\n"
        "    lea 16(%rbp), %rdx\n"
        "    call begin_call\n"
        "    .set .Lat, 256\n"
        "    .irp name, rdi, rsi, rdx, rcx, r8, r9\n"
        "        mov .Lat(%rsp), %\\name\n"
        "        .set .Lat, .Lat + 8\n"
        "    .endr\n"
        "    .irp n, 0, 1, 2, 3, 4, 5, 6, 7\n"
        "        movups 304 + 16 * \\n(%rsp), %xmm\\n\n"
        "    .endr\n"
        "    call *%rax\n"
        "    mov %eax, 432(%rsp)\n"
        "    mov %rsp, %rdi\n"
        "    call end_call\n"
        "    mov 432(%rsp), %eax\n"
        "    leave\n"
        "    .cfi_def_cfa %rsp, 8\n"
        "    ret\n"
        ".cfi_endproc\n"
        ".popsection");
#else
const char gate_thunks[1]; /* no stub is recognised there, so nothing leads here */
#endif
/* clang-format on */

static void *thunk_of(const struct gated *function) {
    return (void *)((uintptr_t)gate_thunks + (size_t)(function - gated) * THUNK_BYTES);
}

static struct gated *gated_at(void **slot) {
    for (struct gated *function = gated; function < gated + count; function++)
        if (function->stub.slot == slot) return function;
    return NULL;
}

bool gate_build(const struct library *libcuda, struct vetting vetting) {
    struct function function;
    vet = vetting.vet;
    for (size_t cursor = 0; next_export(libcuda, &cursor, &function);) {
        if (!must_wait(function.name)) continue;
        struct stub stub = stub_of(libcuda, &function);
        if (!stub.slot || count == MAX_GATED) return false;
        if (gated_at(stub.slot)) continue; /* another name of the same function */
        bool is_known = shares_nothing(function.name) || vetting.is_known(function.name);
        gated[count++] = (struct gated){stub, *stub.slot, !is_known};
    }
    return true;
}

void **gate_slot_behind(const struct library *libcuda, const struct function *function) {
    void **slot = stub_of(libcuda, function).slot;
    struct gated *found = gated_at(slot);
    return found ? &found->target : slot;
}

void gate_install(void) {
    for (struct gated *function = gated; function < gated + count; function++)
        __atomic_store_n(function->stub.slot, thunk_of(function), __ATOMIC_RELEASE);
}

bool gate_is_installed(void) {
    for (struct gated *function = gated; function < gated + count; function++)
        if (*function->stub.slot != thunk_of(function)) return false;
    return true;
}
