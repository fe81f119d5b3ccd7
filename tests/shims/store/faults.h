/* Put in front of the store's sources, this sends their system calls through the harness. */
#pragma once
#include "base/sys.h"

long watched_syscall(long number, long a, long b, long c, long d, long e, long f);
#define raw_syscall watched_syscall
