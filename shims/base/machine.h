/* What this process may use. Nothing is cached: under CRIU it can wake on another machine.
 * `root` goes in front of /proc and /sys; it is empty outside tests. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* The least of the affinity mask and every cgroup CPU quota above us, rounded down; at least 1. */
unsigned usable_cores(const char *root);

/* Bytes that can be faulted in before the machine or a cgroup runs out; UINT64_MAX if unknown. */
uint64_t memory_headroom(const char *root);

bool under_ptrace(void);
