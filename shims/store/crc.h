/* zlib's CRC-32, which Python's standard library can check. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* The service thread calls this before each piece of work: the CPU may have changed. */
void crc_prepare(void);

/* Continues from `crc`, which is 0 at the start. Any thread may call it. */
uint32_t crc_add(uint32_t crc, const void *bytes, size_t length);
