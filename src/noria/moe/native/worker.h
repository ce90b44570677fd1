/* The native worker that serves a GPU's missed experts. structures.py mirrors the first types,
 * and library.py defines the constants of the mailbox, ALIGNMENT, MARK and PREFILL_WEIGHT. */

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define NOWHERE (-1)
#define MATRICES 3 /* Gate, up and down. */
/* The priority of a guessed expert, which is evicted only if nothing else can be. */
#define GUESSED 1e200
/* That of an expert which a long pass has yet to reach, as a multiple of its usage. */
#define COMING 1e100

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELEASE)
#define EXPORT __attribute__((visibility("default")))

/* One tier's slots of one size. The arrays are those of Python's SlotPool. */
typedef struct {
    int64_t *slot_of, *occupants, *starts;
    int64_t open;
    int64_t hand; /* The slot at which the next search for a victim starts. */
} Pool;

/* The CPU thread pool's steps for some experts of one row each, with marks for their numbers. */
typedef struct {
    int64_t *words;
    int64_t count;
} Steps;

typedef struct {
    Pool *vram, *ram;
    int64_t expert_bytes, slot_bytes;
    Steps *steps; /* For 1 to most_jobs experts. */
} Layer;

typedef struct {
    int64_t descriptor, is_direct, size, modified_ns;
} File;

/* The aligned read that brings one matrix into a slot. */
typedef struct {
    int64_t file, offset, bytes;
    int64_t window; /* Where in the slot the read starts. */
    int64_t lead;   /* The bytes before the matrix in its first block. */
} Read;

typedef struct {
    int64_t uses, hits, link_bytes, disk_bytes, cpu_experts;
    /* The first read that failed. Its error is an errno, or -1 if the file ended or changed. */
    int64_t error, error_file, error_offset;
} Report;

/* What a prompt needs beyond a small pass. */
typedef struct {
    int32_t *counts; /* For each of two routers, the rows that chose each expert. */
    int64_t *orders, *moves_left;
    int64_t is_long;
    void (*multiply)(int64_t argument); /* That of Python's ExpertBatch, or NULL. */
    int64_t *arguments;                 /* For each layer. */
    int64_t *jobs, *job_count, room, results;
    /* Those of Python's PrefillTimes. */
    double first_row, further_row, factor, between_shares;
} Prefill;

/* All that Python and the worker share. Python touches it only between passes. */
typedef struct {
    int64_t layer_count, count, used, most_rows;
    Layer *layers;
    int64_t *offsets;       /* For each key, where its matrices lie in a slot. */
    double *usage, *totals, *lasting; /* These and the weights are Python's ExpertUsage's. */
    double use_weight, lasting_weight, disk_factor, most_counted_rows;

    int64_t *mailbox, *request, reply_words;
    uint32_t *rows; /* The bits of the fp32 rows that the CPU multiplies. */
    int64_t width, row_stride;

    File *files; /* Each is followed by its mirror, whose descriptor may be -1. */
    Read *reads;
    int64_t most_bytes_read_ahead;

    void (*lead)(void *pool, int64_t first, int64_t last); /* NULL if the CPU does not help. */
    void *cpu_pool;
    int64_t *next_step;
    int64_t most_jobs, most_step_words, results, result_bytes, biases, bias_bytes;

    double link_rate, cpu_rate; /* In bytes a second. */
    Prefill prefill;
    Report report;
} Shared;

/* How many of the guesses that were found in one tier were then chosen. */
typedef struct {
    int64_t made, right;
    double accuracy;
} Guesses;

typedef struct {
    /* The last requests that chose it, that guessed it, and that moved it to VRAM. */
    int64_t chosen_at, guessed_at, moved_at;
    int64_t rows;   /* That chose it in the last of those requests. */
    int64_t unread; /* Its matrices that are still being read into RAM. */
    Guesses *guessed_in; /* NULL if it was in VRAM when it was last guessed. */
    bool has_failed;
} Expert;

/* The reads that wait for a thread, each as key * MATRICES + matrix. */
typedef struct {
    int64_t *jobs, capacity, head, tail;
    int64_t unfinished;
    int64_t bytes_on_drive[2];
    pthread_cond_t has_jobs;
} ReadQueue;

typedef struct {
    Shared *shared;
    Expert *experts;
    pthread_mutex_t lock;
    pthread_cond_t has_requests, has_served;
    bool is_serving, is_closing;
    /* Requests count the layers of all passes. The mailbox numbers only those that it carries. */
    int64_t request, first_of_pass;
    int64_t served, last_of_pass;
    ReadQueue queue;

    double evicted_usage; /* A running mean, of the experts that left VRAM. */
    /* Estimates of when the link falls idle, and when the last layer's experts were all done. */
    double link_free, layer_end;
    double gap;           /* From there to the next request. */
    double ahead_seconds; /* The link's time for the last moves ahead. */
    Guesses in_ram, on_disk;

    /* In a prompt: where the experts start that are evicted last, and the last moves ahead. */
    int64_t first_coming_key, moved_ahead;
    double share_seconds, layer_ended_at;

    /* Scratch for one request. */
    int64_t *choices, *chosen, *guessed, *missed, *unread, *row_numbers, *steps;
    int64_t *reply, sent_words;
} Worker;

typedef struct {
    int64_t layer, rows, routers;
} Header;

/* The number that the mailbox gives the request that is being served. */
static inline int64_t posted(const Worker *worker) { return worker->served + 1; }

static inline Layer *layer_of(const Worker *worker, int64_t key) {
    return &worker->shared->layers[key / worker->shared->count];
}

/* The address of an expert's slot, or 0 if it has none. */
static inline int64_t address_in(const Pool *pool, int64_t key) {
    return pool->slot_of[key] == NOWHERE ? 0 : pool->starts[pool->slot_of[key]];
}

double seconds_now(void);

/* mailbox.c */
bool has_request(const Worker *worker);
Header receive_header(const Worker *worker);
int64_t receive_choice(const Worker *worker, Header header, int row, int router, int rank);
void receive_rows(const Worker *worker, Header header);
void send_reply(Worker *worker, int64_t words, int64_t tag);
void close_mailbox(Worker *worker);

/* slots.c */
bool order_move(Worker *worker, int64_t *line, int64_t key, double below);
bool admit_to_ram(Worker *worker, int64_t key, double below);
void forget(Pool *pool, int64_t key);

/* reads.c */
void start_reading(Worker *worker, int64_t key);
void wait_until_read(Worker *worker, int64_t key);
void wait_for_all_reads(Worker *worker);

/* cpu_share.c */
void locate_in_ram(const Worker *worker, int64_t key, int64_t *job);
void multiply_on_cpu(Worker *worker, const int64_t *keys, int64_t count, int64_t rows);

/* requests.c */
void note_use(Worker *worker, int64_t key, double amount);
double nudged(double estimate, double ratio, double weight);
void serve_request(Worker *worker);
