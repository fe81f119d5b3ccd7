/* Rows that describe the process rather than a call. */
#pragma once
#include <stdint.h>

enum file_kind { FILE_OTHER, FILE_PIPE, FILE_RM, FILE_UVM };

struct file {
    uint32_t path; /* the id of its DESCRIPTION_PATH row; 0 if unknown */
    enum file_kind kind;
};

/* What `fd` is now. Descriptors are closed, replaced and reused, so this asks every time. */
struct file describe_file(int fd);

/* First in every segment: the command line. */
void describe_process(void);

/* Takes the loader's lock, which a forked child may have inherited in the locked state. */
void describe_modules(void);

/* For a forked child: the one module that call sites need, as `describe_modules` last saw it. */
void describe_libcuda(void);
