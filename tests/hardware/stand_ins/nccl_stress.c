// Calls the plugin as fast as it can: nccl_stress THREADS OPERATIONS.
// Each communicator has a thread that enqueues and one that plays its proxy, while another thread
// opens and closes communicators and passes handles that are stale or made up. Without threads it
// prints the time that an event takes.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "nccl_host.h"

enum { QUEUE = 4096, MOST_THREADS = 8 };

typedef struct {
  Host host;
  HostOperation queue[QUEUE];
  _Atomic int enqueued, finished;
} Stream;

static Stream streams[MOST_THREADS];
static int operations;

static HostOperation enqueue_one(Host host, int number) {
  const char* functions[] = {"AllReduce", "Send", "Recv", "ReduceScatter"};
  return host_enqueue(host, functions[number % 4], 256, "ncclBfloat16", 1 + number % 600);
}

static void run_one(HostOperation* operation) {
  host_start(operation, 1, 2);
  host_await(operation);
  host_send(operation);
  host_receive(operation);
  host_finish(operation);
}

static void* enqueue(void* given) {
  Stream* stream = given;
  for (int number = 0; number < operations; ++number) {
    while (number - stream->finished >= QUEUE) sched_yield();
    stream->queue[number % QUEUE] = enqueue_one(stream->host, number);
    ++stream->enqueued;
  }
  return NULL;
}

static void* run(void* given) {
  Stream* stream = given;
  for (int number = 0; number < operations; ++number) {
    while (stream->enqueued <= number) sched_yield();
    run_one(&stream->queue[number % QUEUE]);
    ++stream->finished;
  }
  return NULL;
}

static void misbehave(void) {
  for (int number = 0; number < 300; ++number) {
    Host host;
    host_open(&host, 4 + number % 2, number, 2, 0);
    HostOperation stale = host_enqueue(host, "Unheard of", SIZE_MAX, "", -5);
    host_close(&host);
    run_one(&stale);
    stale.task = stale.host.context = (void*)((uintptr_t)&host + 8 * number);
    run_one(&stale);
  }
}

static Plugin* real;
static long events;
static int count_start(void* context, void** handle, Description* event) {
  return ++events, real->start(context, handle, event);
}
static int count_stop(void* handle) { return ++events, real->stop(handle); }
static int count_state(void* handle, int state, void* more) {
  return ++events, real->record(handle, state, more);
}

// The figure includes this program's own part of each call.
static void time_events(void) {
  Host host;
  host_open(&host, 5, 1, 1024, 0);
  Plugin counting = *(real = host.plugin);
  counting.start = count_start, counting.stop = count_stop, counting.record = count_state;
  host.plugin = &counting;
  struct timespec began, ended;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &began);
  for (int number = 0; number < operations; ++number) {
    HostOperation operation = enqueue_one(host, number % 64);
    run_one(&operation);
  }
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &ended);
  const double ns = 1e9 * (ended.tv_sec - began.tv_sec) + (ended.tv_nsec - began.tv_nsec);
  printf("%f %f\n", ns / events, ns / operations);
}

int main(int count, char** words) {
  const int pairs = atoi(words[1]);
  operations = atoi(words[2]);
  if (!pairs) return time_events(), 0;
  pthread_t threads[MOST_THREADS][2];
  for (int at = 0; at < pairs; ++at) host_open(&streams[at].host, 4 + at % 2, 1000 + at, 1024, 0);
  for (int at = 0; at < pairs; ++at) {
    HostOperation none = {streams[at].host};
    host_start(&none, 1, 2);  // Before 600 other peers have filled the table.
    pthread_create(&threads[at][0], NULL, enqueue, &streams[at]);
    pthread_create(&threads[at][1], NULL, run, &streams[at]);
  }
  misbehave();
  for (int at = 0; at < 2 * pairs; ++at) pthread_join(threads[at / 2][at % 2], NULL);
  // The host runs far ahead of a GPU that has begun the first of these.
  HostOperation first = host_enqueue(streams[0].host, "AllGather", 7, "ncclFloat64", 0);
  for (int number = 0; number < 3000; ++number) enqueue_one(streams[0].host, 0);
  host_start(&first, -1, -1);
  return 0;
}
