// Calls a profiler plugin as NCCL does, by src/plugin/profiler.cc and transport/net.cc of 2.30.
// It shares nothing with the plugin's own header. It is both C and C++.
#pragma once

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HOST_CHANNELS = 2 };
enum {
  GROUP = 1,
  COLL = 2,
  P2P = 4,
  PROXY_OP = 8,
  PROXY_STEP = 16,
  KERNEL_CH = 64,
  COLL_API = 512
};

typedef struct {
  // Version 4 has one byte here, and whatever follows it is padding.
  uint64_t type;
  void* parent;
  int rank;
  union {
    struct {
      uint64_t sequence;
      const char* func;
      const void* send_buffer;
      void* receive_buffer;
      size_t count;
      int root;
      const char* datatype;
      uint8_t channels, warps;
      const char *algorithm, *protocol;
      void* group;
    } coll;
    struct {
      const char* func;
      void* buffer;
      const char* datatype;
      size_t count;
      int peer;
      uint8_t channels;
      void* group;
    } p2p;
    struct {
      pid_t pid;
      uint8_t channel;
      int peer, steps, chunk, is_send;
    } proxy;
  };
} Description;

typedef struct {
  const char* name;
  union {
    int (*v4)(void**, int*, const char*, uint64_t, int, int, int, void*);
    int (*v5)(void**, uint64_t, int*, const char*, int, int, int, void*);
  } init;
  int (*start)(void*, void**, Description*);
  int (*stop)(void*);
  int (*record)(void*, int, void*);
  int (*finalize)(void*);
} Plugin;

typedef struct {
  Plugin* plugin;
  void* context;
  int version, size, rank;
  pid_t pid;
} Host;

typedef struct {
  Host host;
  void *task, *kernels[HOST_CHANNELS], *sending, *receiving, *awaited;
} HostOperation;

static int host_mask;

static inline void host_open(Host* host, int version, uint64_t id, int size, int rank) {
  const char* name = getenv("NCCL_PROFILER_PLUGIN");
  void* library = name ? dlopen(name, RTLD_NOW) : NULL;
  const char* symbol = version == 4 ? "ncclProfiler_v4" : "ncclProfiler_v5";
  const Host opened = {
      library ? (Plugin*)dlsym(library, symbol) : NULL, NULL, version, size, rank, getpid()};
  *host = opened;
  if (host->plugin && version == 4) {
    host->plugin->init.v4(&host->context, &host_mask, NULL, id, size, size, rank, NULL);
  } else if (host->plugin) {
    host->plugin->init.v5(&host->context, id, &host_mask, NULL, size, size, rank, NULL);
  }
}

static inline void host_close(Host* host) {
  if (host->context) host->plugin->finalize(host->context);
}

static inline void* host_event(const Host* host, int type, void* parent, Description* event) {
  void* handle = NULL;
  event->type = host->version == 4 ? 0xa5a5a5a5a5a5a500u | type : type;
  event->parent = parent;
  event->rank = host->rank;
  // Those of the API come whether or not they were asked for.
  if (host->plugin && (type == COLL_API || __atomic_load_n(&host_mask, __ATOMIC_RELAXED) & type)) {
    host->plugin->start(host->context, &handle, event);
  }
  return handle;
}

static inline void host_stop(const Host* host, void* handle) {
  if (handle) host->plugin->stop(handle);
}

static inline void host_state(const Host* host, void* handle, int state) {
  uint64_t arguments = 0xdead;
  if (handle) host->plugin->record(handle, state, &arguments);
}

static inline HostOperation host_enqueue(Host host, const char* func, size_t count,
                                         const char* type, int peer) {
  HostOperation operation;
  Description event;
  memset(&operation, 0, sizeof operation);
  memset(&event, 0, sizeof event);
  operation.host = host;
  const int is_message = !strcmp(func, "Send") || !strcmp(func, "Recv");
  void* api = host.version == 4 ? NULL : host_event(&host, COLL_API, NULL, &event);
  host_stop(&host, api);
  void* group = host_event(&host, GROUP, NULL, &event);
  if (is_message) {
    event.p2p.func = func, event.p2p.count = count, event.p2p.datatype = type;
    event.p2p.peer = peer, event.p2p.channels = HOST_CHANNELS;
  } else {
    event.coll.func = func, event.coll.count = count, event.coll.datatype = type;
    event.coll.root = peer, event.coll.channels = HOST_CHANNELS;
  }
  operation.task = host_event(&host, is_message ? P2P : COLL, api ? api : group, &event);
  host_stop(&host, operation.task);
  host_stop(&host, group);
  return operation;
}

// Its kernel starts. A peer below 0 is none.
static inline void host_start(HostOperation* operation, int from, int to) {
  const Host* host = &operation->host;
  Description event;
  memset(&event, 0, sizeof event);
  event.proxy.pid = host->pid, event.proxy.peer = from;
  operation->receiving = from < 0 ? NULL : host_event(host, PROXY_OP, operation->task, &event);
  event.proxy.peer = to, event.proxy.is_send = 1;
  operation->sending = to < 0 ? NULL : host_event(host, PROXY_OP, operation->task, &event);
  for (int channel = 0; channel < HOST_CHANNELS; ++channel) {
    operation->kernels[channel] = host_event(host, KERNEL_CH, operation->task, &event);
  }
}

static inline void host_send(HostOperation* operation) {
  Description event;
  memset(&event, 0, sizeof event);
  void* step = host_event(&operation->host, PROXY_STEP, operation->sending, &event);
  const int states[] = {8, 20, 20, 9};  // The wait for the peer is told at each try.
  for (int at = 0; at < 4; ++at) host_state(&operation->host, step, states[at]);
  host_stop(&operation->host, step);
}

static inline void host_await(HostOperation* operation) {
  Description event;
  memset(&event, 0, sizeof event);
  operation->awaited = host_event(&operation->host, PROXY_STEP, operation->receiving, &event);
  host_state(&operation->host, operation->awaited, 10);
}

static inline void host_receive(HostOperation* operation) {
  host_state(&operation->host, operation->awaited, 11);
  host_state(&operation->host, operation->awaited, 12);
  host_stop(&operation->host, operation->awaited);
}

static inline void host_finish(HostOperation* operation) {
  host_stop(&operation->host, operation->sending);
  host_stop(&operation->host, operation->receiving);
  for (int channel = 0; channel < HOST_CHANNELS; ++channel) {
    host_state(&operation->host, operation->kernels[channel], 22);
    host_stop(&operation->host, operation->kernels[channel]);
  }
}
