// NCCL's profiler plugin. It notes in shared memory when each operation is enqueued, when its
// kernel starts and when that finishes. reader.py reads the same layout.
//
// The callbacks run on NCCL's threads. They allocate nothing, take no lock, never wait and never
// fail. Contexts and handles are numbers and not pointers, so a stale one, or one from another
// process, cannot lead outside the file.
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "interface.h"

#define MAGIC 0x316c63636e7773u  // "swnccl1"
enum { COMMUNICATORS = 256, OPERATIONS = 1024, PEERS = 256, PEERS_TRIED = 16, CHANGES_TRIED = 64 };

typedef _Atomic uint64_t Word;
#define GET(word) atomic_load_explicit(&(word), memory_order_relaxed)
#define SET(word, value) atomic_store_explicit(&(word), (value), memory_order_relaxed)
#define NEXT(word) (atomic_fetch_add_explicit(&(word), 1, memory_order_relaxed) + 1)

enum { CLOSED, OPENING, OPEN };

typedef struct {
  Word state, id, size, rank;
  Word collectives;
  // These only grow, also from one communicator in this place to the next.
  Word enqueued, launches, running_launch, kernels_started, kernels_finished, steps;
} Communicator;

// Its status holds its place among the enqueued, and how many channels have started and finished.
enum { FINISHED = 1, STARTED = 1 << 8, PLACE_SHIFT = 16 };

typedef struct {
  Word status, launch;
  Word number;  // Among the collectives, or among the messages to or from its peer.
  Word bytes;
  Word what;  // The function, and above its byte the root or the peer.
} Operation;

typedef struct {
  Word rank_plus_one, sends, receives, steps_sent, steps_awaited, steps_received;
} Peer;

typedef struct {
  Operation operations[OPERATIONS];
  Peer peers[PEERS];
} Tables;

typedef struct {
  Word magic, pid, pid_namespace, used, status_plus_one;
  Communicator communicators[COMMUNICATORS];
  Tables tables[COMMUNICATORS];
} Record;

static Record* record;
static char path[PATH_MAX];
static pid_t own_pid;

// The order is that of the reader's names. Any other function counts as the first.
static const char* const FUNCTIONS[] = {"",          "Send",          "Recv",      "AllReduce",
                                        "AllGather", "ReduceScatter", "Broadcast", "Reduce"};
enum { SEND = 1 };

// A handle is its kind, the place of its communicator, and a number whose meaning goes by its kind.
enum { OF_NOTHING, OF_COMMUNICATOR, OF_OPERATION, OF_LAUNCH, OF_KERNEL, OF_TRANSFER, OF_STEP };

typedef struct {
  unsigned kind, at;
  uint64_t number;
} Handle;

static void* pack(unsigned kind, unsigned at, uint64_t number) {
  return (void*)(uintptr_t)(number << 11 | at << 3 | kind);
}

static Handle unpack(const void* packed) {
  const uint64_t bits = (uintptr_t)packed;
  const Handle handle = {bits & 7, bits >> 3 & (COMMUNICATORS - 1), bits >> 11};
  const bool is_open = record && atomic_load_explicit(&record->communicators[handle.at].state,
                                                      memory_order_acquire) == OPEN;
  return is_open ? handle : (Handle){OF_NOTHING, 0, 0};
}

// Touching a page that a full file system cannot give would end the job with SIGBUS.
static bool reserve(int flags, size_t start, size_t length) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < sizeof(Record)) return false;
  const int file = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | flags, 0600);
  if (file < 0) return false;
  const bool has_room = posix_fallocate(file, (off_t)start, (off_t)length) == 0;
  if (has_room && !record) {
    void* memory = mmap(NULL, sizeof(Record), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    record = memory == MAP_FAILED ? NULL : memory;
  }
  close(file);
  if (!record) unlink(path);
  return has_room && record;
}

static const char* variable(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value && *value ? value : otherwise;
}

// Only its parent is sure to learn how a process has ended.
static void note_exit(int status, void* unused) {
  if (getpid() == own_pid) SET(record->status_plus_one, (status & 255) + 1);
}

// The folder is the one that the probe's _node.py names. Its sidecar has made it.
__attribute__((constructor)) static void open_record(void) {
  const char* node = variable("SLURMD_NODENAME", "");
  const int length = snprintf(path, sizeof path, "%s/stallwatch-%u-%s%s%s",
                              variable("STALLWATCH_SHM_DIR", "/dev/shm"), getuid(),
                              variable("STALLWATCH_JOB_ID", ""), *node ? "-" : "", node);
  struct stat status;
  if (length < 0 || length > PATH_MAX - 64 || lstat(path, &status) != 0) return;
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || status.st_mode & 077) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  own_pid = getpid();
  snprintf(path + length, 64, "/%d-%lld.nccl", own_pid, now.tv_sec * 1000000000LL + now.tv_nsec);
  if (!reserve(O_CREAT | O_EXCL, 0, offsetof(Record, tables))) return;
  SET(record->pid, own_pid);
  SET(record->pid_namespace, stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0);
  on_exit(note_exit, NULL);
  atomic_store(&record->magic, MAGIC);
}

static bool change(Word* word, uint64_t from, uint64_t to) {
  return atomic_compare_exchange_strong(word, &from, to);
}

static void raise_to(Word* word, uint64_t least) {
  for (int tries = 0; tries < CHANGES_TRIED; ++tries) {
    const uint64_t value = GET(*word);
    if (value >= least || change(word, value, least)) return;
  }
}

static void clear(Tables* tables) {
  for (int at = 0; at < OPERATIONS; ++at) SET(tables->operations[at].status, 0);
  for (Peer* peer = tables->peers; peer < tables->peers + PEERS; ++peer) {
    SET(peer->rank_plus_one, 0);
    SET(peer->sends, 0);
    SET(peer->receives, 0);
    SET(peer->steps_sent, 0);
    SET(peer->steps_awaited, 0);
    SET(peer->steps_received, 0);
  }
}

static int init(void** context, uint64_t id, int* mask, int size, int rank) {
  *context = NULL;
  for (unsigned at = 0; record && getpid() == own_pid && at < COMMUNICATORS; ++at) {
    Communicator* own = &record->communicators[at];
    if (!change(&own->state, CLOSED, OPENING)) continue;
    if (!reserve(0, offsetof(Record, tables) + at * sizeof(Tables), sizeof(Tables))) {
      atomic_store(&own->state, CLOSED);
      break;
    }
    clear(&record->tables[at]);
    SET(own->id, id);
    SET(own->size, size);
    SET(own->rank, rank);
    SET(own->collectives, 0);
    SET(own->kernels_finished, GET(own->kernels_started));
    raise_to(&record->used, at + 1);
    atomic_store(&own->state, OPEN);
    *context = pack(OF_COMMUNICATOR, at, (uint64_t)own_pid);
    const int wanted = EVENT_LAUNCH | EVENT_COLLECTIVE | EVENT_MESSAGE | EVENT_KERNEL;
    __atomic_store_n(mask, wanted | EVENT_TRANSFER | EVENT_STEP, __ATOMIC_RELAXED);
    break;
  }
  return 0;
}

static int finalize(void* context) {
  const Handle own = unpack(context);
  if (own.kind == OF_COMMUNICATOR) atomic_store(&record->communicators[own.at].state, CLOSED);
  return 0;
}

// A peer that has once found no room never does, so the counts of the others are whole.
static Peer* find_peer(unsigned at, int rank) {
  const uint64_t key = (uint64_t)(unsigned)rank + 1;
  const uint64_t first = key * 0x9e3779b97f4a7c15u >> 56;
  for (uint64_t tries = 0; tries < PEERS_TRIED; ++tries) {
    Peer* peer = &record->tables[at].peers[(first + tries) % PEERS];
    if (GET(peer->rank_plus_one) == 0) change(&peer->rank_plus_one, 0, key);
    if (GET(peer->rank_plus_one) == key) return peer;
  }
  return NULL;
}

static unsigned code_of(const char* function) {
  unsigned code = sizeof FUNCTIONS / sizeof *FUNCTIONS - 1;
  while (code && !(function && *function == *FUNCTIONS[code] && !strcmp(function, FUNCTIONS[code])))
    --code;
  return code;
}

// A name such as "ncclBfloat16" ends in its bits. Those that do not have eight.
static uint64_t size_of(const char* type) {
  const size_t length = type ? strlen(type) : 0;
  const char* bits = length < 2 ? "" : type + length - 2;
  return !strcmp(bits, "32") ? 4 : !strcmp(bits, "16") ? 2 : !strcmp(bits, "64") ? 8 : 1;
}

// Kernels of one communicator run in order, so all is over that came before the running one.
static bool is_unfinished(const Communicator* own, const Operation* operation) {
  const uint64_t status = GET(operation->status);
  const uint8_t started = status / STARTED, finished = status;
  return status && GET(operation->launch) >= GET(own->running_launch) &&
         (!started || finished < started);
}

// The oldest unfinished operations are the ones that tell, so a full table takes no more.
static void* enqueue(unsigned at, unsigned code, uint64_t number, uint64_t bytes, int peer) {
  Communicator* own = &record->communicators[at];
  const uint64_t place = NEXT(own->enqueued), launch = GET(own->launches);
  Operation* operation = &record->tables[at].operations[place % OPERATIONS];
  if (is_unfinished(own, operation)) return pack(OF_LAUNCH, at, launch);
  SET(operation->status, 0);
  SET(operation->launch, launch);
  SET(operation->number, number);
  SET(operation->bytes, bytes);
  SET(operation->what, (uint64_t)(unsigned)peer << 8 | code);
  atomic_store_explicit(&operation->status, place << PLACE_SHIFT, memory_order_release);
  return pack(OF_OPERATION, at, place);
}

static void* enqueue_collective(unsigned at, const EventDetails* event) {
  const uint64_t number = NEXT(record->communicators[at].collectives);
  if (!event->collective.channels) return NULL;  // No kernel will tell of it.
  const uint64_t bytes = event->collective.count * size_of(event->collective.type);
  return enqueue(at, code_of(event->collective.function), number, bytes, event->collective.root);
}

static void* enqueue_message(unsigned at, const EventDetails* event) {
  const int rank = event->message.peer;
  if ((uint64_t)rank == GET(record->communicators[at].rank)) return NULL;
  Peer* peer = find_peer(at, rank);
  const unsigned code = code_of(event->message.function);
  const uint64_t number = !peer ? 0 : code == SEND ? NEXT(peer->sends) : NEXT(peer->receives);
  return enqueue(at, code, number, event->message.count * size_of(event->message.type), rank);
}

// Returns the operation, unless a later one has taken its room.
static const Operation* count_channel(unsigned at, uint64_t place, uint64_t what) {
  Operation* operation = &record->tables[at].operations[place % OPERATIONS];
  for (int tries = 0; place && tries < CHANGES_TRIED; ++tries) {
    const uint64_t status = GET(operation->status);
    if (status >> PLACE_SHIFT != place) break;
    if (change(&operation->status, status, status + what)) return operation;
  }
  return NULL;
}

static void* start_kernel(Handle parent) {
  if (parent.kind != OF_OPERATION && parent.kind != OF_LAUNCH) return NULL;
  Communicator* own = &record->communicators[parent.at];
  const uint64_t place = parent.kind == OF_OPERATION ? parent.number : 0;
  const Operation* operation = count_channel(parent.at, place, STARTED);
  raise_to(&own->running_launch, operation ? GET(operation->launch) : place ? 0 : parent.number);
  (void)NEXT(own->kernels_started);
  return pack(OF_KERNEL, parent.at, place);
}

static void* start_transfer(unsigned at, const EventDetails* event) {
  const Peer* peer = event->transfer.pid == own_pid ? find_peer(at, event->transfer.peer) : NULL;
  return peer ? pack(OF_TRANSFER, at, (uint64_t)(peer - record->tables[at].peers)) : NULL;
}

// The proxy thread of one process may serve another, whose context then comes along.
static void* start(const void* context, uint64_t type, const void* parent,
                   const EventDetails* event) {
  const Handle own = unpack(context);
  if (own.kind != OF_COMMUNICATOR || own.number != (uint64_t)own_pid) return NULL;
  switch (type) {
    case EVENT_LAUNCH:
      (void)NEXT(record->communicators[own.at].launches);
      return NULL;
    case EVENT_COLLECTIVE:
      return enqueue_collective(own.at, event);
    case EVENT_MESSAGE:
      return enqueue_message(own.at, event);
    case EVENT_KERNEL:
      return start_kernel(unpack(parent));
    case EVENT_TRANSFER:
      return start_transfer(own.at, event);
    case EVENT_STEP: {
      const Handle transfer = unpack(parent);
      return transfer.kind == OF_TRANSFER ? pack(OF_STEP, transfer.at, transfer.number) : NULL;
    }
    default:
      return NULL;
  }
}

// An operation's own stop means only that it is enqueued.
static int stop(void* handle) {
  const Handle kernel = unpack(handle);
  if (kernel.kind == OF_KERNEL) {
    count_channel(kernel.at, kernel.number, FINISHED);
    (void)NEXT(record->communicators[kernel.at].kernels_finished);
  }
  return 0;
}

static int note_state(void* handle, int state, void* arguments) {
  const Handle step = unpack(handle);
  if (step.kind != OF_STEP) return 0;
  Peer* peer = &record->tables[step.at].peers[step.number % PEERS];
  if (state == STEP_SENT) (void)NEXT(peer->steps_sent);
  if (state == STEP_AWAITED) (void)NEXT(peer->steps_awaited);
  if (state == STEP_RECEIVED) {
    (void)NEXT(peer->steps_received);
    (void)NEXT(record->communicators[step.at].steps);
  }
  return 0;
}

static int init_v4(void** context, int* mask, const char* name, uint64_t id, int nodes, int size,
                   int rank, void* log) {
  return init(context, id, mask, size, rank);
}

static int init_v5(void** context, uint64_t id, int* mask, const char* name, int nodes, int size,
                   int rank, void* log) {
  return init(context, id, mask, size, rank);
}

static int start_v4(void* context, void** handle, const EventV4* event) {
  *handle = start(context, event->type, event->parent, &event->details);
  return 0;
}

static int start_v5(void* context, void** handle, const EventV5* event) {
  *handle = start(context, event->type, event->parent, &event->details);
  return 0;
}

ProfilerV4 ncclProfiler_v4 = {"stallwatch", init_v4, start_v4, stop, note_state, finalize};
ProfilerV5 ncclProfiler_v5 = {"stallwatch", init_v5, start_v5, stop, note_state, finalize};
