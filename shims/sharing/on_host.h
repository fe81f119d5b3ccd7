/* Exported memory that is located on the host. The driver cannot restore it, so around a checkpoint
 * we keep its bytes in plain memory and make it anew. For the service thread, while no thread of
 * the program's is past the gate. Both return the driver's failure, and can then be called again.
 */
#pragma once

int on_host_put_aside(void);
int on_host_bring_back(void);

void on_host_forget(void); /* in a forked child */
