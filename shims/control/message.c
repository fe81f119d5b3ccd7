#include "control/message.h"

#include "base/settings.h"
#include "control/order.h"

static struct {
    struct answer answer;
    char failed[64]; /* the name of the item that gave that answer */
} last;

#define EACH_OF(all, p)                                                                          \
    for (const struct participant *const *at = all.each, *p; at < all.each + all.count && (p = *at); \
         at++)
#define EACH_ORDER(all, o) \
    EACH_OF(all, p) for (const struct order *o = p->orders; o && o->name; o++)
#define EACH_ITEM(item, items, end) \
    for (const char *item = items; item < end && *item; item += strlen(item) + 1)

static bool is_setting(const char *item) {
    const char *name;
    for (size_t i = 0; (name = settings_name(i)); i++)
        if (value_of(item, name)) return true;
    return false;
}

static bool is_known(struct participants all, const char *item) {
    EACH_ORDER(all, order) if (value_of(item, order->name)) return true;
    return is_setting(item);
}

static struct answer carry_out(struct participants all, const char *item) {
    if (is_setting(item))
        return settings_apply(item) ? DONE : FAILURE(CODE_INVALID, "its value makes no sense");
    EACH_ORDER(all, order) {
        const char *argument = value_of(item, order->name);
        struct answer answer = argument ? order->carry_out(argument) : DONE;
        if (answer.code) return answer;
    }
    return DONE;
}

/* Returns whether the message goes on. */
static bool note(const char *item, struct answer answer) {
    struct text name = TEXT(last.failed);
    put_bytes(&name, item, strcspn(item, "="));
    last.answer = answer;
    return !answer.code;
}

void message_carry_out(struct participants all, const char *items, const char *end) {
    last.answer = DONE;
    EACH_OF(all, p) if (p->begin_message) p->begin_message();
    EACH_ITEM(item, items, end) {
        if (is_known(all, item)) continue;
        note(item, FAILURE(CODE_UNKNOWN, "its shim has no such order"));
        return;
    }
    EACH_ITEM(item, items, end) if (!note(item, carry_out(all, item))) return;
}

static void put_word(struct text *out, const char *word) {
    put(out, word);
    put(out, " ");
}

/* The names of all orders and settings, and whatever else the participants promise. */
static void put_features(struct participants all, struct text *out) {
    const char *name;
    put(out, "features=");
    EACH_ORDER(all, order) put_word(out, order->name);
    for (size_t i = 0; (name = settings_name(i)); i++) put_word(out, name);
    EACH_OF(all, p) if (p->features) put_word(out, p->features);
    put_bytes(out, "", 1);
}

void message_put_reply(struct participants all, struct text *out) {
    put_number_field(out, "", "code", last.answer.code);
    if (last.answer.code) {
        put_field(out, "", "failed", last.failed);
        put_field(out, "", "why", last.answer.why);
    }
    put_features(all, out);
    EACH_OF(all, p) if (p->put_status) p->put_status(out);
}
