#include "sharing/obstacles.h"

#include "guard/survey.h"
#include "sharing/answering.h"
#include "sharing/exports.h"
#include "sharing/imports.h"
#include "sharing/watch.h"

static bool say(struct text *why, const char *clause) { return put(why, clause), true; }

bool holds_what_cannot_return(struct text *why) {
    struct import_facts imported = imports_describe();
    if (imported.multicast) return say(why, "it holds a multicast object, which cannot be rebuilt");
    if (imported.fabric || exports_describe(false).as_fabric)
        return say(why, "it shares memory by a fabric handle, which cannot be rebuilt");
    struct watched watched = watch_describe();
    if (watched.multicast_or_fabric)
        return say(why, "it holds multicast or fabric memory, which cannot be rebuilt");
    if (watched.imports && !answering_has_started())
        return say(why,
                   "it has imported GPU memory, and off the direct path the driver could never "
                   "restore that");
    if (imported.strangers)
        return say(why,
                   "it has imported memory whose owner is not on the direct path, or a cuMemAlloc "
                   "of less than 2 MiB, and the driver could never restore that");
    if (imported.fixed)
        return say(why, "it has given imported memory to a function that we cannot follow");
    if (!imported.dead_owner) return false;
    put(why, "it has imported memory from process ");
    put_number(why, imported.dead_owner);
    return say(why, ", which has ended, so nobody is left to save that");
}

/* The kernel module says who has imported memory, but not whose. A process on the direct path knows
 * the owners of its imports, so only the others are in doubt. */
static uint32_t find_importer(struct survey *survey) {
    static struct neighbours neighbours;
    survey_neighbours(survey, (uint32_t)sys(SYS_getpid), &neighbours);
    for (struct neighbour *n = neighbours.each; n < neighbours.each + neighbours.count; n++)
        if (n->imported && ask_by_name(n->pid, ASK_STRANGERS) != REPLY_NO) return n->pid;
    return 0;
}

bool may_have_outsider(struct text *why) {
    struct export_facts exported = exports_describe(true);
    struct survey survey;
    struct watched watched = watch_describe();
    /* On the direct path, our own exports for legacy handles are descriptors too. */
    bool by_descriptor =
        answering_has_started() ? exported.by_descriptor : watched.has_exported_descriptor;
    if (!by_descriptor && !watched.has_exported_legacy) return false;
    /* A peer gives its imports up and then stops answering, perhaps just after we have looked. So
     * only one that is found twice in a row counts. */
    uint32_t pid = find_importer(&survey);
    for (uint32_t last = 0, looks = 1; pid && pid != last && looks < MAX_LINKS; looks++) {
        last = pid;
        pid = find_importer(&survey);
    }
    if (pid) {
        put(why, "it has exported GPU memory, and process ");
        put_number(why, pid);
        return say(why, " has imported some in a way that a checkpoint would cut off");
    }
    bool is_blind = *survey.failure || !survey_held(&survey);
    return (exported.unclaimed_on_host || (is_blind && exported.unclaimed)) &&
           say(why,
               "it has exported memory that no process on the direct path has imported, and "
               "the kernel module cannot say whether another has");
}
