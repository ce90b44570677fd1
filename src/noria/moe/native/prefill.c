/* A layer of a prompt whose experts are all in RAM. The device's queue calls these in turn. */

#include <math.h>
#include <stdlib.h>

#include "worker.h"

#define JOB_NUMBERS 7
/* The share of a layer's moves ahead that the link should have left at its next orders. */
#define WANTED_BACKLOG 0.2

/* The argument of the exported functions. */
typedef struct {
    Worker *worker;
    int64_t layer, has_guesses;
} Call;

typedef struct {
    int64_t key, rows;
} Miss;

static int by_rows(const void *one, const void *other) {
    const Miss *a = one, *b = other;
    return a->rows != b->rows ? a->rows - b->rows : a->key - b->key;
}

/* List a layer's absent experts that have rows, fewest first. Returns how many there are. */
static int64_t list_misses(const Worker *worker, int64_t layer, const int32_t *rows, Miss *misses) {
    int64_t count = 0, first = layer * worker->shared->count;
    for (int64_t number = 0; number < worker->shared->count; number++)
        if (rows[number] && !address_in(worker->shared->layers[layer].vram, first + number))
            misses[count++] = (Miss){first + number, rows[number]};
    qsort(misses, count, sizeof(Miss), by_rows);
    return count;
}

static double cpu_seconds(const Worker *worker, Miss miss) {
    const Prefill *prefill = &worker->shared->prefill;
    double for_each_byte = prefill->first_row + prefill->further_row * (miss.rows - 1);
    return prefill->factor * layer_of(worker, miss.key)->expert_bytes * for_each_byte;
}

/* How many of the first misses the CPU ends sooner than the link would, with its `other` moves. */
static int64_t cpu_share(const Worker *worker, const Miss *misses, int64_t count, double other) {
    const Shared *shared = worker->shared;
    double by_cpu = shared->prefill.between_shares;
    int64_t taken = 0, rows = 0;
    for (; shared->prefill.multiply && taken < count; taken++) {
        double each = layer_of(worker, misses[taken].key)->expert_bytes / shared->link_rate;
        by_cpu += cpu_seconds(worker, misses[taken]), rows += misses[taken].rows;
        if (by_cpu >= (count + other - taken) * each || rows > shared->prefill.room) break;
    }
    return taken;
}

static void count_uses(Worker *worker, int64_t layer, const int32_t *rows) {
    Shared *shared = worker->shared;
    int64_t pairs = 0;
    for (int64_t number = 0; number < shared->count; number++) pairs += rows[number];
    double share = fmin(shared->most_counted_rows * shared->used / pairs, 1);
    for (int64_t number = 0; number < shared->count; number++)
        if (rows[number]) note_use(worker, layer * shared->count + number, rows[number] * share);
}

/* Make these misses the jobs of the CPU's batch, and note each one's first row in `firsts`. */
static void write_jobs(Worker *worker, const Miss *misses, int64_t count, int64_t *firsts) {
    const Shared *shared = worker->shared;
    const Prefill *prefill = &shared->prefill;
    worker->share_seconds = 0;
    for (int64_t at = 0, first = 0; at < count; first += misses[at++].rows) {
        int64_t *job = prefill->jobs + JOB_NUMBERS * at;
        locate_in_ram(worker, misses[at].key, job);
        job[4] = prefill->results + first * shared->result_bytes;
        job[5] = firsts[misses[at].key % shared->count] = first;
        job[6] = misses[at].rows;
        worker->share_seconds += cpu_seconds(worker, misses[at]);
    }
    if (prefill->multiply) *prefill->job_count = count;
}

/* Divide the layer's misses, and then those that the next router guessed, and write the orders.
 *
 * Rates drift, so the shares also steer the link's backlog, which keeps both sides busy. */
EXPORT void order_layer(const Call *call) {
    Worker *worker = call->worker;
    Shared *shared = worker->shared;
    const int64_t count = shared->count, first = call->layer * count;
    const int32_t *chosen = shared->prefill.counts, *guessed = chosen + count;
    int64_t *orders = shared->prefill.orders, *moves = orders + MOVES, moved = 0;
    int64_t *slots = moves + 2 * MOVE_WORDS * count, *firsts = slots + count;
    Miss misses[count];

    worker->request++;
    if (shared->prefill.is_long) worker->first_coming_key = first;
    count_uses(worker, call->layer, chosen);
    for (int64_t number = 0; number < count; number++) {
        firsts[number] = NOWHERE;
        if (call->has_guesses && guessed[number])
            worker->experts[first + count + number].guessed_at = worker->request;
    }
    int64_t missed = list_misses(worker, call->layer, chosen, misses);
    double backlog = LOAD(*shared->prefill.moves_left);
    double excess = backlog - WANTED_BACKLOG * worker->moved_ahead;
    double other = call->has_guesses ? worker->moved_ahead + excess : backlog;
    int64_t for_cpu = cpu_share(worker, misses, missed, other);
    write_jobs(worker, misses, for_cpu, firsts);
    shared->report.cpu_experts += for_cpu;
    for (int64_t at = for_cpu; at < missed; at++)
        moved += order_move(worker, moves + MOVE_WORDS * moved, misses[at].key, INFINITY);
    orders[CLAIMED] = 0, orders[MOVES_NOW] = moved;
    for (int64_t number = 0; number < count; number++)
        slots[number] = address_in(shared->layers[call->layer].vram, first + number);

    missed = call->has_guesses ? list_misses(worker, call->layer + 1, guessed, misses) : 0;
    /* This takes effect a layer late, so a whole correction would overshoot. */
    for_cpu = cpu_share(worker, misses, missed, excess / 2);
    for (int64_t at = missed - 1; at >= for_cpu; at--) {
        if (!order_move(worker, moves + MOVE_WORDS * moved, misses[at].key, GUESSED)) break;
        moved++;
    }
    orders[MOVES_AHEAD] = worker->moved_ahead = moved - orders[MOVES_NOW];
}

EXPORT void multiply_share(const Call *call) {
    Worker *worker = call->worker;
    Prefill *prefill = &worker->shared->prefill;
    double start = seconds_now();
    if (worker->layer_ended_at) {
        double ratio = (start - worker->layer_ended_at) / prefill->between_shares;
        prefill->between_shares = nudged(prefill->between_shares, ratio, PREFILL_WEIGHT);
    }
    if (!*prefill->job_count) {
        /* A CPU that was busy once is tried again. */
        prefill->factor = nudged(prefill->factor, 1 / prefill->factor, 0.01);
        return;
    }
    prefill->multiply(prefill->arguments[call->layer]);
    double ratio = (seconds_now() - start) / worker->share_seconds;
    prefill->factor = nudged(prefill->factor, ratio, PREFILL_WEIGHT);
}

/* The device and the CPU have both multiplied their experts. */
EXPORT void end_layer(const Call *call) { call->worker->layer_ended_at = seconds_now(); }
