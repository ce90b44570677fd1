/* The worker's end of the mailbox. kernels/mailbox.py describes the messages. */

#include <string.h>

#include "worker.h"

static bool is_tagged(int64_t word, int64_t request) { return word >> 32 == (int32_t)request; }

/* The data of a word of the present request. The device is sending it, so the wait is short. */
static uint32_t receive(const Worker *worker, int64_t at) {
    int64_t word;
    do word = LOAD(worker->shared->request[at]);
    while (!is_tagged(word, posted(worker)));
    return word;
}

bool has_request(const Worker *worker) {
    return is_tagged(LOAD(worker->shared->request[0]), posted(worker));
}

Header receive_header(const Worker *worker) {
    uint32_t data = receive(worker, 0), rows = data % (1 << ROUTERS_BIT) >> ROWS_BIT;
    return (Header){data % (1 << ROWS_BIT), rows, data >> ROUTERS_BIT};
}

int64_t receive_choice(const Worker *worker, Header header, int row, int router, int rank) {
    return receive(worker, 1 + (row * header.routers + router) * worker->shared->used + rank);
}

/* Put the rows where the CPU's steps read them. */
void receive_rows(const Worker *worker, Header header) {
    const Shared *shared = worker->shared;
    int64_t at = 1 + header.rows * header.routers * shared->used;
    for (int64_t row = 0; row < header.rows; row++)
        for (int64_t column = 0; column < shared->width; column++)
            shared->rows[row * shared->row_stride + column] = receive(worker, at++);
}

/* Send the first words of `worker->reply`. Tags come round, so no older word may stay behind. */
void send_reply(Worker *worker, int64_t words, int64_t tag) {
    int64_t *target = worker->shared->mailbox + REPLY;
    for (int64_t at = 0; at < words; at++) STORE(target[at], tag << DATA_BITS | worker->reply[at]);
    for (int64_t at = words; at < worker->sent_words; at++) target[at] = 0;
    worker->sent_words = words;
}

/* Answer every later request with no experts. */
void close_mailbox(Worker *worker) {
    memset(worker->reply, 0, worker->shared->reply_words * sizeof(int64_t));
    send_reply(worker, worker->shared->reply_words, CLOSED);
}
