// What the plugin needs of NCCL's profiler interface, in versions 4 (NCCL 2.27) and 5 (2.28).
// Later versions of NCCL adapt to these. Members that the plugin never reads are left out at the
// end.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum EventType {
  EVENT_LAUNCH = 1 << 0,  // NCCL's "group": the operations of one kernel.
  EVENT_COLLECTIVE = 1 << 1,
  EVENT_MESSAGE = 1 << 2,
  EVENT_TRANSFER = 1 << 3,  // NCCL's "proxy operation": one channel's traffic with one peer.
  EVENT_STEP = 1 << 4,
  EVENT_KERNEL = 1 << 6,
};

enum StepState {
  STEP_SENT = 9,  // The network has taken it.
  STEP_AWAITED = 10,
  STEP_RECEIVED = 11,  // The network has delivered it.
};

typedef union {
  struct {
    uint64_t number_in_type;
    const char* function;
    const void* input;
    void* output;
    size_t count;
    int root;
    const char* type;
    uint8_t channels;
  } collective;
  struct {
    const char* function;
    void* buffer;
    const char* type;
    size_t count;
    int peer;
    uint8_t channels;
  } message;
  struct {
    pid_t pid;
    uint8_t channel;
    int peer;
  } transfer;
} EventDetails;

typedef struct {
  uint8_t type;
  void* parent;
  int rank;
  EventDetails details;
} EventV4;

typedef struct {
  uint64_t type;
  void* parent;
  int rank;
  EventDetails details;
} EventV5;

typedef struct {
  const char* name;
  int (*init)(void** context, int* mask, const char* name, uint64_t id, int nodes, int size,
              int rank, void* log);
  int (*start)(void* context, void** handle, const EventV4* event);
  int (*stop)(void* handle);
  int (*note_state)(void* handle, int state, void* arguments);
  int (*finalize)(void* context);
} ProfilerV4;

typedef struct {
  const char* name;
  int (*init)(void** context, uint64_t id, int* mask, const char* name, int nodes, int size,
              int rank, void* log);
  int (*start)(void* context, void** handle, const EventV5* event);
  int (*stop)(void* handle);
  int (*note_state)(void* handle, int state, void* arguments);
  int (*finalize)(void* context);
} ProfilerV5;
