/* Keeps memory shared between processes across checkpoints and parks. docs/sharing.md is its
 * manual.
 *
 * The driver cannot restore a process that holds an import. So each importer gives its imports up
 * beforehand, and keeps their addresses. The owner saves the memory as any other, and exports it
 * again once it is back. Before its unlock, each importer maps the new memory at the old address.
 */
#pragma once
#include "base/path.h"

/* The outer one comes first, so that the guard sees what imports are left. The inner one follows
 * the direct path, which closes the gate at a lock and refills at an unlock. */
extern const struct participant sharing_outer, sharing_inner;

/* Whether an unlock has imports to make anew. */
bool sharing_is_away(void);
