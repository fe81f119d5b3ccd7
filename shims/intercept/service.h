/* Listens to the service pipe: turns commands and replies into steps, and answers messages that
 * are meant for the shim. Both functions stand in for libc's, and keep its errno. */
#pragma once
#include <stddef.h>
#include <sys/types.h>

ssize_t service_read(int fd, void *data, size_t length);
ssize_t service_write(int fd, const void *data, size_t length);

void service_forget(void); /* in a forked child */
