// Stands in for libnvidia-ml.so.1, by the structures and codes of NVIDIA's nvidia-ml-py.
// GPU N is the folder $NVML_STAND_IN/N. Each file there holds a figure, and one that is missing is
// not supported. While the file "hang" exists, a call about that GPU does not return.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SUCCESS, NOT_SUPPORTED = 3, TOO_SMALL = 7, NOT_LOADED = 9, TIMEOUT = 10, LOST = 15 };
enum { MOST_GPUS = 64 };

typedef char* Device;
static char devices[MOST_GPUS], registered[MOST_GPUS];
static long xids_read;

static const char* path_of(int index, const char* name) {
  static _Thread_local char path[4096];
  if (index < 0)
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_STAND_IN"), name);
  else
    snprintf(path, sizeof path, "%s/%d/%s", getenv("NVML_STAND_IN"), index, name);
  return path;
}

static int has(int index, const char* name) { return access(path_of(index, name), F_OK) == 0; }

static int reach(const char* device) {
  while (has(device - devices, "hang")) usleep(50000);
  return has(device - devices, "lost") ? LOST : SUCCESS;
}

static int figure(const char* device, const char* name, unsigned long long* value) {
  if (reach(device)) return LOST;
  FILE* file = fopen(path_of(device - devices, name), "r");
  if (!file) return NOT_SUPPORTED;
  const int found = fscanf(file, "%llu", value);
  fclose(file);
  return found == 1 ? SUCCESS : NOT_SUPPORTED;
}

static int small_figure(const char* device, const char* name, unsigned* value) {
  unsigned long long wide = 0;
  const int code = figure(device, name, &wide);
  *value = wide;
  return code;
}

int nvmlInitWithFlags(unsigned flags) {
  while (has(-1, "hang")) usleep(50000);
  return has(-1, "not_loaded") ? NOT_LOADED : SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  for (*count = 0; *count < MOST_GPUS && has(*count, "");) ++*count;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
  *device = devices + index;
  return SUCCESS;
}

int nvmlDeviceGetUUID(Device device, char* text, unsigned length) {
  snprintf(text, length, "GPU-5a5a5a5a-%04d", (int)(device - devices));
  return reach(device);
}

int nvmlDeviceGetPciInfo_v3(Device device, char* info) {
  const unsigned domain_bus_device[] = {0, 0x18 + (device - devices), 0};
  memcpy(info + 16, domain_bus_device, sizeof domain_bus_device);
  return reach(device);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetCurrentClocksEventReasons(Device device, unsigned long long* reasons) {
  return figure(device, "reasons", reasons);
}

int nvmlDeviceGetRemappedRows(Device device, unsigned* corrected, unsigned* uncorrected,
                              unsigned* is_pending, unsigned* has_failed) {
  small_figure(device, "remap_failed", has_failed);
  return small_figure(device, "remap_pending", is_pending);
}
#endif

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, unsigned long long* reasons) {
  return figure(device, "reasons", reasons);
}

int nvmlDeviceGetTemperature(Device device, int sensor, unsigned* celsius) {
  return small_figure(device, "celsius", celsius);
}

int nvmlDeviceGetUtilizationRates(Device device, unsigned* rates) {
  return small_figure(device, "utilization", rates);
}

int nvmlDeviceGetTotalEccErrors(Device device, int is_uncorrected, int is_aggregate,
                                unsigned long long* count) {
  return is_uncorrected && !is_aggregate ? figure(device, "ecc", count) : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkState(Device device, unsigned link, unsigned* is_up) {
  char name[32];
  snprintf(name, sizeof name, "link_%u", link);
  return small_figure(device, name, is_up);
}

typedef struct {
  uint32_t field, scope;
  int64_t timestamp, latency;
  int type, code;
  unsigned long long value;
} Field;

int nvmlDeviceGetFieldValues(Device device, int count, Field* fields) {
  for (Field* each = fields; each < fields + count; ++each) {
    char name[48];
    snprintf(name, sizeof name, "field_%u_%u", each->field, each->scope);
    each->type = each->field == 230 ? 1 : 3;
    each->code = figure(device, name, &each->value);
  }
  return reach(device);
}

typedef struct {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance, compute_instance;
} Process;

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned* count, Process* processes) {
  if (reach(device)) return LOST;
  FILE* file = fopen(path_of(device - devices, "processes"), "r");
  const unsigned room = *count;
  Process found = {0};
  for (*count = 0; file && fscanf(file, "%u %llu", &found.pid, &found.memory) == 2; ++*count) {
    if (*count < room) processes[*count] = found;
  }
  if (file) fclose(file);
  return *count > room ? TOO_SMALL : SUCCESS;
}

int nvmlEventSetCreate(void** set) {
  struct stat status;
  xids_read = stat(path_of(-1, "xids"), &status) == 0 ? status.st_size : 0;
  *set = registered;
  return SUCCESS;
}

int nvmlDeviceRegisterEvents(Device device, unsigned long long types, void* set) {
  registered[device - devices] = (types & 8) != 0;
  return reach(device);
}

typedef struct {
  Device device;
  unsigned long long type, data;
} Event;

// Each line of the file "xids" is a GPU and its Xid.
int nvmlEventSetWait_v2(void* set, Event* event, unsigned timeout_ms) {
  for (unsigned waited_ms = 0; waited_ms < timeout_ms; waited_ms += 100) {
    FILE* file = fopen(path_of(-1, "xids"), "r");
    unsigned index = 0;
    const int is_new = file && fseek(file, xids_read, SEEK_SET) == 0 &&
                       fscanf(file, "%u %llu", &index, &event->data) == 2;
    if (is_new) xids_read = ftell(file);
    if (file) fclose(file);
    if (is_new && registered[index % MOST_GPUS]) {
      event->device = devices + index, event->type = 8;
      return SUCCESS;
    }
    usleep(100000);
  }
  return TIMEOUT;
}
