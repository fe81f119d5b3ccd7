/* The first versions of the loader's functions, so that a shim built on a new glibc loads on an old
 * one. */
#pragma once

#if defined(__x86_64__)
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
#else
#define FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#endif

FIRST_VERSION(dlsym);
FIRST_VERSION(dlopen);
