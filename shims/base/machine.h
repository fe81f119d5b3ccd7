/* What this process may use. Nothing is cached: under CRIU it can wake on another machine.
 * `root` goes in front of /proc and /sys; it is empty outside tests. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The least of the affinity mask and every cgroup CPU quota above us, rounded down; at least 1. */
unsigned usable_cores(const char *root);

/* Bytes that can be faulted in before the machine or a cgroup runs out; UINT64_MAX if unknown. */
uint64_t memory_headroom(const char *root);

bool under_ptrace(void);

/* Asks for huge pages on a range whose holes are about to be read, if the kernel has the shared
 * huge page of zeros. Without that, reading a hole would take real memory. */
void share_huge_zeros(char *base, size_t length);
