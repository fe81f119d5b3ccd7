/* Notices that CRIU has dumped this process, which nothing tells a process that is suspended
 * already. It is a file in memory that only a dump reads, and reading sets its time of access. */
#pragma once
#include <stdbool.h>

/* Does nothing if there is one, or if the kernel refuses. */
void witness_post(void);

/* Returns whether it was read. */
bool witness_dismiss(void);
