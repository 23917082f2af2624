// One rank of a program in C that uses NCCL: nccl_program RANK SIZE FAULT.
// A thread plays its GPU and NCCL's proxy, and the ranks' ring is a file in $OUT.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>

#include "nccl_host.h"

enum { MOST_RANKS = 16, CULPRIT = 1, MOMENT = 20, STEPS = 60 };

typedef struct {
  _Atomic uint64_t delivered[2][MOST_RANKS], signature[2][MOST_RANKS][4], last_held;
} Ring;

typedef struct {
  HostOperation operation;
  int communicator, from, to, is_faulty;
  uint64_t signature;
} Kernel;

static Ring* ring;
static Host hosts[2];
static uint64_t sent[2], received[2];
static int rank, size;
static const char* fault;

static int is(const char* name) { return !strcmp(fault, name); }

static void rest_for_good(void) {
  for (;;) pause();
}

static void* run_kernel(void* given) {
  Kernel* kernel = given;
  const int at = kernel->communicator, is_ring = kernel->from >= 0 && kernel->to >= 0;
  pthread_setname_np(pthread_self(), "NCCL Progress 0");
  if (kernel->is_faulty && is("never_starts")) rest_for_good();
  if (kernel->is_faulty && is("long_queue")) sleep(7);
  host_start(&kernel->operation, kernel->from, kernel->to);
  if (kernel->is_faulty && is("freezes")) rest_for_good();
  for (int step = 0; step < (is_ring ? size : 1); ++step) {
    if (kernel->to >= 0) {
      host_send(&kernel->operation);
      ring->signature[at][kernel->to][sent[at]++ % 4] = kernel->signature;
      if (!(kernel->is_faulty && is("dead_link"))) ++ring->delivered[at][kernel->to];
    }
    if (kernel->from >= 0) {
      host_await(&kernel->operation);
      while (ring->delivered[at][rank] <= received[at]) usleep(500);
      host_receive(&kernel->operation);
      if (ring->signature[at][rank][received[at]++ % 4] != kernel->signature) rest_for_good();
    }
  }
  host_finish(&kernel->operation);
  return NULL;
}

static void call(int at, const char* func, size_t count, int from, int to, int is_faulty) {
  const int peer = from < 0 ? to : to < 0 ? from : 0;
  Kernel kernel = {
      host_enqueue(hosts[at], func, count, "ncclFloat32", peer), at, from, to, is_faulty, count};
  pthread_t gpu;
  pthread_create(&gpu, NULL, run_kernel, &kernel);
  pthread_join(gpu, NULL);
}

static void note_process(void) {
  char path[4096];
  if (!getenv("NVML_STAND_IN")) return;
  snprintf(path, sizeof path, "%s/%d/processes", getenv("NVML_STAND_IN"), rank);
  FILE* file = fopen(path, "w");
  if (!file) exit(2);
  fprintf(file, "%d 1000\n", getpid());
  fclose(file);
}

static int exists(const char* name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("OUT"), name);
  return access(path, F_OK) == 0;
}

// The ranks see the file at different moments. None is more than one turn ahead of another.
static int is_released(uint64_t turn) {
  uint64_t unset = 0;
  if (exists("stop")) atomic_compare_exchange_strong(&ring->last_held, &unset, turn + 1);
  return ring->last_held == turn;
}

int main(int count, char** words) {
  char path[4096];
  rank = atoi(words[1]), size = atoi(words[2]), fault = words[3];
  snprintf(path, sizeof path, "%s/ring%s", getenv("OUT"), getenv("RING") ? getenv("RING") : "");
  const int file = open(path, O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof *ring) != 0) return 2;
  ring = mmap(NULL, sizeof *ring, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  note_process();
  const int version = getenv("PROFILER_VERSION") ? atoi(getenv("PROFILER_VERSION")) : 5;
  for (int at = 0; at < 2; ++at) host_open(&hosts[at], version, 0xabc0 + at, size, rank);
  const int left = (rank + size - 1) % size, right = (rank + 1) % size;
  // With HOLD, it trains until the file "fault" or "stop" appears. Rank 1 then stops the ring.
  uint64_t turn = 0;
  for (int step = 0; step < STEPS;
       step += !getenv("HOLD") || step != MOMENT || is_released(++turn)) {
    const int is_faulty = rank == CULPRIT && step == MOMENT && (!getenv("HOLD") || exists("fault"));
    if (is_faulty && is("sleeps")) rest_for_good();
    if (is_faulty && is("leaves")) return 0;
    if (is_faulty && is("crashes")) return 3;
    if (is_faulty && is("other_order")) call(1, "AllReduce", 256, left, right, 0);
    call(0, "AllReduce", is_faulty && is("other_size") ? 4096 : 256, left, right, is_faulty);
    if (is("never_sends") && rank < 2) {
      if (is_faulty) rest_for_good();
      call(1, rank ? "Send" : "Recv", 8, rank ? -1 : 1, rank ? 0 : -1, 0);
    }
    usleep(30000);
  }
  for (int at = 0; at < 2; ++at) host_close(&hosts[at]);
  return 0;
}
