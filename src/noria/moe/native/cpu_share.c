/* The CPU's share of a layer: this thread fills in the CPU back end's steps, and leads its pool. */

#include "worker.h"

#define JOB_NUMBERS 6

/* Write the first numbers of a job: the addresses of the expert's matrices, and of its biases. */
void locate_in_ram(const Worker *worker, int64_t key, int64_t *job) {
    const Shared *shared = worker->shared;
    int64_t slot = address_in(layer_of(worker, key)->ram, key);
    for (int matrix = 0; matrix < MATRICES; matrix++)
        job[matrix] = slot + shared->offsets[key * MATRICES + matrix];
    job[MATRICES] = shared->biases + key * shared->bias_bytes;
}

/* Run a batch of jobs, whose numbers take the place of the marks that ExpertSteps left. */
static void run(Worker *worker, const Layer *layer, const int64_t *numbers, int64_t jobs) {
    Shared *shared = worker->shared;
    const Steps *steps = &layer->steps[jobs - 1];
    for (int64_t at = 0; at < steps->count; at++) {
        int64_t word = steps->words[at];
        worker->steps[at] = word < MARK ? word : numbers[word / MARK - 1] + word % MARK;
    }
    int64_t end = (int64_t)(worker->steps + steps->count);
    *shared->next_step = (int64_t)worker->steps;
    while (*shared->next_step < end) shared->lead(shared->cpu_pool, 0, end);
}

/* Multiply each row by those of these experts that it chose. They are in RAM, and of one layer. */
void multiply_on_cpu(Worker *worker, const int64_t *keys, int64_t count, int64_t rows) {
    const Shared *shared = worker->shared;
    const Layer *layer = layer_of(worker, keys[0]);
    int64_t numbers[shared->most_jobs * JOB_NUMBERS], jobs = 0;
    for (const int64_t *key = keys; key < keys + count; key++) {
        for (int64_t pair = 0; pair < rows * shared->used; pair++) {
            if (worker->choices[pair] != *key) continue;
            int64_t *job = numbers + JOB_NUMBERS * jobs++;
            locate_in_ram(worker, *key, job);
            job[4] = shared->results + pair * shared->result_bytes;
            job[5] = (int64_t)&worker->row_numbers[pair / shared->used];
            if (jobs == shared->most_jobs) run(worker, layer, numbers, jobs), jobs = 0;
        }
    }
    if (jobs) run(worker, layer, numbers, jobs);
}
