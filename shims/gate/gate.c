/* A call counts itself in and then looks at the gate, while the service thread closes the gate and
 * then looks at the count. So at least one of them sees the other.
 *
 * A call that never leaves, as after a cancellation or a longjmp, stays counted. Then no memory is
 * moved by us again, and the driver's own path does the work. */
#include "gate/gate.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>

static atomic_uint closed, entered;
/* A signal handler that makes a call within a call must not wait: the outer one is counted. */
static THREAD_LOCAL volatile bool is_inside;

bool gate_enter(void) {
    if (is_inside) return false;
    for (;;) {
        while (closed) sys(SYS_futex, &closed, FUTEX_WAIT_PRIVATE, true);
        entered++;
        if (!closed) return is_inside = true;
        entered--;
    }
}

bool gate_try_enter(void) {
    if (closed) return false;
    entered++;
    if (!closed) return true;
    entered--;
    return false;
}

void gate_leave(void) {
    is_inside = false;
    entered--;
}

void gate_exempt_this_thread(void) { is_inside = true; }

bool gate_close(uint64_t patience_ns) {
    closed = true;
    uint64_t began = now_ns();
    for (uint64_t ns = 20 * MICROSECOND; entered; ns = smaller(2 * ns, MILLISECOND)) {
        if (now_ns() - began >= patience_ns) return false;
        nap(ns);
    }
    return true;
}

void gate_open(void) {
    if (atomic_exchange(&closed, false)) sys(SYS_futex, &closed, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void gate_forget(void) {
    closed = false;
    entered = is_inside;
}
