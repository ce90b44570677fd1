/* Eviction: the least used expert among a run of slots, which approximates eviction.py's LFU. */

#include <math.h>

#include "worker.h"

#define SLOTS_COMPARED 256
/* The CPU waits while a long pass is given its slots, which it soon gives up again. */
#define SLOTS_COMPARED_IN_LONG_PASS 64

/* What would be lost by evicting an expert. It is infinite for one that must stay. */
typedef double Priority(const Worker *worker, int64_t key);

static double lasting_usage(const Shared *shared, int64_t key) {
    return shared->lasting[key] * shared->lasting_weight;
}

static double priority_in_vram(const Worker *worker, int64_t key) {
    const Shared *shared = worker->shared;
    const Expert *expert = &worker->experts[key];
    if (expert->chosen_at == worker->request) return INFINITY;
    if (expert->guessed_at == worker->request) return GUESSED;
    double usage = shared->usage[key];
    if (shared->disk_factor && !address_in(layer_of(worker, key)->ram, key))
        usage += lasting_usage(shared, key) * shared->disk_factor;
    return key >= worker->first_coming_key ? (usage + 1) * COMING : usage;
}

static double priority_in_ram(const Worker *worker, int64_t key) {
    const Shared *shared = worker->shared;
    const Expert *expert = &worker->experts[key];
    bool may_be_moving = expert->moved_at >= worker->request - 1;
    if (may_be_moving || LOAD(expert->unread) || expert->chosen_at == worker->request)
        return INFINITY;
    if (expert->guessed_at == worker->request) return GUESSED;
    double lasting = lasting_usage(shared, key);
    /* RAM first gives up its copies of what will stay in VRAM. */
    if (address_in(layer_of(worker, key)->vram, key) && lasting > worker->evicted_usage)
        return -lasting;
    return lasting + shared->usage[key];
}

void forget(Pool *pool, int64_t key) {
    if (pool->slot_of[key] != NOWHERE) pool->occupants[pool->slot_of[key]] = NOWHERE;
    pool->slot_of[key] = NOWHERE;
}

/* Give a key the slot of least priority, if that is below a bound. Returns that priority. */
static inline double admit(Worker *worker, Pool *pool, Priority *rank, int64_t key, double below) {
    int64_t victim = 0, slot = pool->hand % pool->open;
    bool is_long = worker->first_coming_key < INT64_MAX;
    int64_t enough = is_long ? SLOTS_COMPARED_IN_LONG_PASS : SLOTS_COMPARED;
    double least = INFINITY;
    for (int64_t seen = 0; seen < pool->open && least > -INFINITY; seen++) {
        if (seen >= enough && least < GUESSED) break;
        int64_t occupant = pool->occupants[slot];
        double priority = occupant == NOWHERE ? -INFINITY : rank(worker, occupant);
        if (priority < least) least = priority, victim = slot;
        slot = slot + 1 == pool->open ? 0 : slot + 1;
    }
    pool->hand = slot;
    if (least < below) {
        if (pool->occupants[victim] != NOWHERE) forget(pool, pool->occupants[victim]);
        pool->occupants[victim] = key;
        pool->slot_of[key] = victim;
    }
    return least;
}

/* Write the line for a move from RAM, if the expert can have a slot of a priority below a bound. */
bool order_move(Worker *worker, int64_t *line, int64_t key, double below) {
    const Layer *layer = layer_of(worker, key);
    double least = admit(worker, layer->vram, priority_in_vram, key, below);
    if (least >= below) return false;
    if (least < COMING) worker->evicted_usage += (fmax(least, 0) - worker->evicted_usage) / 64;
    line[0] = address_in(layer->ram, key);
    line[1] = address_in(layer->vram, key);
    line[2] = layer->slot_bytes;
    worker->experts[key].moved_at = worker->request;
    worker->shared->report.link_bytes += layer->expert_bytes;
    return true;
}

bool admit_to_ram(Worker *worker, int64_t key, double below) {
    return admit(worker, layer_of(worker, key)->ram, priority_in_ram, key, below) < below;
}
