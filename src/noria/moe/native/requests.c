/* One layer's request: divide its misses between the link, the CPU and the disk, and look ahead. */

#include <math.h>
#include <string.h>

#include "worker.h"

/* The seconds from the arrival of a layer's last expert until the device has multiplied it. */
#define DEVICE_PRODUCTS 20e-6
#define LONGEST_GAP 2e-3

typedef struct {
    Header header;
    int64_t chosen, guessed;  /* The lengths of the worker's lists of these names. */
    int64_t missed, unread;   /* The chosen that only RAM holds, and those that it lacks too. */
    int64_t for_link;         /* The first of `missed`. The CPU takes the others. */
    int64_t moved, slots_start;
    double now, cpu_seconds;
} Request;

static bool is_in_vram(const Worker *worker, int64_t key) {
    return address_in(layer_of(worker, key)->vram, key);
}

static bool has_slot_in_ram(const Worker *worker, int64_t key) {
    return address_in(layer_of(worker, key)->ram, key);
}

static bool is_in_ram(const Worker *worker, int64_t key) {
    return has_slot_in_ram(worker, key) && !LOAD(worker->experts[key].unread);
}

static bool has_failed(const Worker *worker) { return LOAD(worker->shared->report.error); }

static void note_guesses(Guesses *guesses) {
    double surprise = guesses->right - guesses->accuracy * guesses->made;
    guesses->accuracy += surprise / (guesses->made + 200);
    guesses->made = guesses->right = 0;
}

/* List the distinct experts that the rows chose, and those that the next router guessed. */
static void read_choices(Worker *worker, Request *request) {
    const Shared *shared = worker->shared;
    int64_t first = request->header.layer * shared->count, used = shared->used;
    Header header = request->header;
    for (int64_t pair = 0; pair < request->header.rows * used; pair++) {
        int64_t key = first + receive_choice(worker, header, pair / used, 0, pair % used);
        Expert *expert = &worker->experts[worker->choices[pair] = key];
        if (expert->chosen_at != worker->request) {
            worker->chosen[request->chosen++] = key;
            expert->chosen_at = worker->request, expert->rows = 0;
        }
        expert->rows++;
    }
    for (int64_t rank = 0; rank < used && header.routers > 1; rank++) { /* Likeliest first. */
        for (int64_t row = 0; row < request->header.rows; row++) {
            int64_t number = receive_choice(worker, header, row, 1, rank);
            Expert *expert = &worker->experts[first + shared->count + number];
            if (expert->guessed_at != worker->request)
                worker->guessed[request->guessed++] = first + shared->count + number;
            expert->guessed_at = worker->request;
        }
    }
}

/* Whether one miss deserves the link more: by its rows, and then by what the cache would gain. */
static bool comes_before(const Worker *worker, int64_t key, int64_t other) {
    int64_t more_rows = worker->experts[key].rows - worker->experts[other].rows;
    return more_rows ? more_rows > 0 : worker->shared->usage[key] > worker->shared->usage[other];
}

/* Count that the present request chose an expert. One that was just moved ahead is no hit. */
void note_use(Worker *worker, int64_t key, double amount) {
    Shared *shared = worker->shared;
    Expert *expert = &worker->experts[key];
    expert->chosen_at = worker->request;
    shared->usage[key] += amount * shared->use_weight;
    shared->totals[key] += amount;
    shared->lasting[key] += amount;
    shared->report.uses++;
    shared->report.hits += is_in_vram(worker, key) && expert->moved_at != worker->request - 1;
}

/* Count the choices, sort the misses, and start to read those that RAM lacks. */
static void find_misses(Worker *worker, Request *request) {
    Shared *shared = worker->shared;
    double share = fmin(shared->most_counted_rows / request->header.rows, 1);
    for (int64_t at = 0; at < request->chosen; at++) {
        int64_t key = worker->chosen[at];
        Expert *expert = &worker->experts[key];
        note_use(worker, key, expert->rows * share);
        if (expert->guessed_in && expert->guessed_at == worker->request - 1)
            expert->guessed_in->right++;
        if (is_in_vram(worker, key)) continue;
        if (is_in_ram(worker, key)) {
            int64_t place = request->missed++;
            for (; place && comes_before(worker, key, worker->missed[place - 1]); place--)
                worker->missed[place] = worker->missed[place - 1];
            worker->missed[place] = key;
        } else {
            worker->unread[request->unread++] = key;
            if (has_slot_in_ram(worker, key)) continue;
            /* There is room once the guesses have arrived, since RAM has slots for three layers. */
            while (!admit_to_ram(worker, key, INFINITY)) wait_for_all_reads(worker);
            start_reading(worker, key);
        }
    }
    note_guesses(&worker->in_ram);
    note_guesses(&worker->on_disk);
}

/* Start to read the guessed experts that are on disk, and keep listed only those in RAM alone. */
static void read_ahead(Worker *worker, Request *request) {
    int64_t kept = 0;
    for (int64_t at = 0; at < request->guessed; at++) {
        int64_t key = worker->guessed[at];
        Expert *expert = &worker->experts[key];
        expert->guessed_in = NULL;
        if (is_in_vram(worker, key)) continue;
        expert->guessed_in = is_in_ram(worker, key) ? &worker->in_ram : &worker->on_disk;
        expert->guessed_in->made++;
        /* A read waits long for its first byte, which matters where experts are small. */
        bool pays = worker->on_disk.accuracy > 0.5 &&
                    layer_of(worker, key)->expert_bytes < worker->shared->most_bytes_read_ahead;
        if (expert->guessed_in == &worker->in_ram)
            worker->guessed[kept++] = key;
        else if (pays && !has_slot_in_ram(worker, key) && admit_to_ram(worker, key, GUESSED))
            start_reading(worker, key);
    }
    request->guessed = kept;
}

/* Give each miss to the link or the CPU, whichever would finish it sooner. */
static void divide(Worker *worker, Request *request) {
    const Shared *shared = worker->shared;
    double bytes = shared->layers[request->header.layer].expert_bytes;
    double by_link = bytes / shared->link_rate;
    /* A free link can move a guess instead, of which the CPU would have done about half. */
    double other_use = request->guessed ? by_link * worker->in_ram.accuracy / 2 : 0;
    double link_end = worker->link_free + DEVICE_PRODUCTS + other_use;
    for (int64_t last = request->missed; request->for_link < last;) {
        double by_cpu = bytes * worker->experts[worker->missed[last - 1]].rows / shared->cpu_rate;
        if (shared->lead && request->now + request->cpu_seconds + by_cpu < link_end + by_link)
            request->cpu_seconds += by_cpu, last--;
        else
            link_end += by_link, request->for_link++;
    }
}

static void move(Worker *worker, Request *request, int64_t key, double below) {
    int64_t *line = worker->reply + MOVES + MOVE_WORDS * request->moved;
    if (!order_move(worker, line, key, below)) return;
    request->moved++;
    worker->link_free += layer_of(worker, key)->expert_bytes / worker->shared->link_rate;
}

/* Whether a move gains more by its head start than it would hold up if it were not needed. */
static bool has_time_for(const Worker *worker, int64_t key, double chance) {
    double seconds = layer_of(worker, key)->expert_bytes / worker->shared->link_rate;
    return worker->link_free + seconds * (1 - chance) < worker->layer_end + worker->gap;
}

/* Fill the link's idle time: with guesses, and then with what the CPU took, if it is much used. */
static void move_ahead(Worker *worker, Request *request) {
    int64_t most = request->moved + request->chosen;
    for (int64_t at = 0; at < request->guessed && request->moved < most; at++) {
        int64_t key = worker->guessed[at];
        if (is_in_ram(worker, key) && has_time_for(worker, key, worker->in_ram.accuracy))
            move(worker, request, key, GUESSED);
    }
    for (int64_t at = request->for_link; at < request->missed && request->moved < most; at++) {
        int64_t key = worker->missed[at];
        if (has_time_for(worker, key, 0)) move(worker, request, key, worker->shared->usage[key]);
    }
}

/* Other programs come and go, so one odd time moves an estimate only a little. */
double nudged(double estimate, double ratio, double weight) {
    return estimate * pow(fmin(fmax(ratio, 0.5), 2), weight);
}

/* The CPU takes its misses in RAM first, and then those from the disk as they arrive. */
static void do_cpu_share(Worker *worker, Request *request) {
    Shared *shared = worker->shared;
    int64_t count = request->missed - request->for_link;
    receive_rows(worker, request->header);
    if (count) {
        double start = seconds_now();
        multiply_on_cpu(worker, worker->missed + request->for_link, count, request->header.rows);
        double ratio = request->cpu_seconds / (seconds_now() - start);
        shared->cpu_rate = nudged(shared->cpu_rate, ratio, 0.03);
    }
    for (int64_t at = 0; at < request->unread; at++) {
        wait_until_read(worker, worker->unread[at]);
        if (!has_failed(worker))
            multiply_on_cpu(worker, &worker->unread[at], 1, request->header.rows);
    }
    STORE(shared->mailbox[COMPUTED], posted(worker));
    shared->report.cpu_experts += count + request->unread;
}

static void answer(Worker *worker, const Request *request) {
    int64_t words = request->slots_start + request->header.rows * worker->shared->used;
    send_reply(worker, words, posted(worker) % TAGS + 1);
}

void serve_request(Worker *worker) {
    Shared *shared = worker->shared;
    Header header = receive_header(worker);
    int64_t *reply = worker->reply, pairs = header.rows * shared->used;
    int64_t distinct = pairs < shared->count ? pairs : shared->count;
    Request request = {
        .header = header, .slots_start = MOVES + 2 * MOVE_WORDS * distinct, .now = seconds_now(),
    };
    memset(reply, 0, (request.slots_start + pairs) * sizeof(int64_t));
    /* After a failed read every expert is left out, so that the device reaches the pass's end. */
    if (has_failed(worker)) return answer(worker, &request);
    double gap = fmin(fmax(request.now - worker->layer_end, 0), LONGEST_GAP);
    if (worker->request > worker->first_of_pass) worker->gap += (gap - worker->gap) / 32;

    read_choices(worker, &request);
    find_misses(worker, &request);
    read_ahead(worker, &request);
    for (; !shared->lead && request.unread; request.now = seconds_now()) {
        int64_t key = worker->missed[request.missed++] = worker->unread[--request.unread];
        wait_until_read(worker, key);
    }
    if (has_failed(worker)) return answer(worker, &request);

    /* Of the earlier moves, only the last ones ahead can still be on their way. */
    double latest = request.now + worker->ahead_seconds;
    worker->link_free = fmin(fmax(worker->link_free, request.now), latest);
    divide(worker, &request);
    for (int64_t at = 0; at < request.for_link; at++)
        move(worker, &request, worker->missed[at], INFINITY);
    const Pool *vram = shared->layers[header.layer].vram;
    for (int64_t pair = 0; pair < pairs; pair++)
        reply[request.slots_start + pair] = address_in(vram, worker->choices[pair]);
    double arrival = worker->link_free;
    worker->layer_end = fmax(arrival + DEVICE_PRODUCTS, request.now + request.cpu_seconds);
    reply[MOVES_NOW] = request.moved;
    if (header.routers > 1) move_ahead(worker, &request);
    reply[MOVES_AHEAD] = request.moved - reply[MOVES_NOW];
    worker->ahead_seconds = worker->link_free - arrival;
    bool has_cpu_share = request.for_link < request.missed || request.unread;
    reply[AWAITED] = has_cpu_share ? posted(worker) : 0;
    answer(worker, &request);

    if (has_cpu_share) {
        do_cpu_share(worker, &request);
        worker->layer_end = fmax(arrival + DEVICE_PRODUCTS, seconds_now());
    } else if (request.missed && shared->lead) {
        shared->cpu_rate *= 1.0005; /* So that a CPU which was busy once is tried again. */
    }
}
