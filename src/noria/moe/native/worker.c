/* The worker's life, and the start and end of its passes. Python calls these. */

#include <errno.h>
#include <sched.h>
#include <time.h>

#include "worker.h"

#define LISTS 5
#define POLLS_BETWEEN_YIELDS 4096
#define TURN_NS 50000000 /* Python looks for Ctrl-C this often. */

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

EXPORT int64_t shared_size(void) { return sizeof(Shared); }

static int64_t *take(int64_t **free_words, int64_t count) {
    *free_words += count;
    return *free_words - count;
}

EXPORT int64_t worker_size(const Shared *shared) {
    int64_t keys = shared->layer_count * shared->count, pairs = shared->most_rows * shared->used;
    int64_t words = keys * MATRICES + LISTS * pairs + shared->most_rows + shared->most_step_words;
    words += shared->reply_words;
    return sizeof(Worker) + keys * sizeof(Expert) + words * sizeof(int64_t);
}

/* The worker's memory is `worker_size` zeros. */
EXPORT void set_up_worker(Worker *worker, Shared *shared) {
    int64_t keys = shared->layer_count * shared->count, pairs = shared->most_rows * shared->used;
    *worker = (Worker){
        .shared = shared, .experts = (Expert *)(worker + 1), .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_requests = PTHREAD_COND_INITIALIZER, .has_served = PTHREAD_COND_INITIALIZER,
        .queue = {.capacity = keys * MATRICES, .has_jobs = PTHREAD_COND_INITIALIZER},
        .gap = 50e-6, .in_ram.accuracy = 0.8, .on_disk.accuracy = 0.8,
    };
    int64_t *free_words = (int64_t *)(worker->experts + keys);
    int64_t **lists[LISTS] = {
        &worker->choices, &worker->chosen, &worker->guessed, &worker->missed, &worker->unread,
    };
    for (int at = 0; at < LISTS; at++) *lists[at] = take(&free_words, pairs);
    worker->queue.jobs = take(&free_words, keys * MATRICES);
    worker->row_numbers = take(&free_words, shared->most_rows);
    worker->steps = take(&free_words, shared->most_step_words);
    worker->reply = take(&free_words, shared->reply_words);
    for (int64_t row = 0; row < shared->most_rows; row++) worker->row_numbers[row] = row;
    for (int64_t key = 0; key < keys; key++) worker->experts[key].moved_at = NOWHERE;
}

/* The body of the serving thread. It polls the mailbox during a pass, and sleeps between passes. */
EXPORT void serve_until_closed(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    while (!worker->is_closing) {
        if (worker->served >= worker->last_of_pass) {
            worker->is_serving = false;
            pthread_cond_broadcast(&worker->has_served);
            pthread_cond_wait(&worker->has_requests, &worker->lock);
            continue;
        }
        pthread_mutex_unlock(&worker->lock);
        for (int64_t polls = 1; worker->served < LOAD(worker->last_of_pass); polls++) {
            if (has_request(worker)) {
                worker->request++;
                serve_request(worker);
                STORE(worker->served, posted(worker));
            } else if (polls % POLLS_BETWEEN_YIELDS == 0) {
                sched_yield();
            }
        }
        wait_for_all_reads(worker);
        pthread_mutex_lock(&worker->lock);
    }
    pthread_mutex_unlock(&worker->lock);
}

static void serve_up_to(Worker *worker, int64_t last) {
    pthread_mutex_lock(&worker->lock);
    STORE(worker->last_of_pass, last);
    worker->is_serving = true;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->has_requests);
}

/* A prompt posts no requests. */
EXPORT void begin_pass(Worker *worker, int64_t requests) {
    worker->shared->report = (Report){0};
    worker->first_of_pass = worker->request + 1;
    worker->first_coming_key = INT64_MAX;
    worker->moved_ahead = 0, worker->layer_ended_at = 0;
    serve_up_to(worker, worker->served + requests);
}

/* Wait for the pass's last request and for all reads, but no longer than a turn. */
EXPORT bool has_pass_ended(Worker *worker) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + TURN_NS) / 1000000000;
    deadline.tv_nsec = (deadline.tv_nsec + TURN_NS) % 1000000000;
    pthread_mutex_lock(&worker->lock);
    if (worker->is_serving) pthread_cond_timedwait(&worker->has_served, &worker->lock, &deadline);
    bool has_ended = !worker->is_serving;
    pthread_mutex_unlock(&worker->lock);
    return has_ended;
}

/* End a pass that failed, once the device is idle. Forget whatever may not have arrived whole. */
EXPORT void abandon_pass(Worker *worker) {
    const Shared *shared = worker->shared;
    serve_up_to(worker, 0);
    while (!has_pass_ended(worker)) continue;
    for (int64_t key = 0; key < shared->layer_count * shared->count; key++) {
        Expert *expert = &worker->experts[key];
        if (expert->moved_at >= worker->first_of_pass) forget(layer_of(worker, key)->vram, key);
        if (expert->has_failed) forget(layer_of(worker, key)->ram, key);
        expert->has_failed = false;
    }
}

/* Let all threads return. If Python exits in the middle of a pass, that fails without waiting. */
EXPORT void close_worker(Worker *worker) {
    STORE(worker->shared->report.error, ECANCELED);
    serve_up_to(worker, 0);
    while (!has_pass_ended(worker)) continue;
    close_mailbox(worker);
    pthread_mutex_lock(&worker->lock);
    worker->is_closing = true;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->has_requests);
    pthread_cond_broadcast(&worker->queue.has_jobs);
}
