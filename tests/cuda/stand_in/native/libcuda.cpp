// A stand-in for libcuda.so.1: devices, streams, graphs and memory, and `stand_in_*` for the tests.
#include <dlfcn.h>

#include <cstdio>

#include "driver.h"

extern "C" {

extern char __start_unmodelled[], __stop_unmodelled[];  // build.py puts the other calls there

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* missing) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  void* newer = dlsym(self, (name + std::string("_v2")).c_str());
  const bool is_modelled = newer && (newer < __start_unmodelled || newer >= __stop_unmodelled);
  *function = is_modelled ? newer : dlsym(self, name);
  if (missing) *missing = !*function;
  return kOk;
}

int cuGetErrorName(int status, const char** name) {
  static const std::map<int, const char*> names{
      {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
      {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
      {kNoBinary, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
      {kInvalidPtx, "CUDA_ERROR_INVALID_PTX"},
      {kPtxTooNew, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"},
      {kOutOfResources, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"},
      {kNotSupported, "CUDA_ERROR_NOT_SUPPORTED"}};
  return *name = names.count(status) ? names.at(status) : "STAND_IN_ERROR", kOk;
}
int cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }

IGNORED(cuInit)
int cuDriverGetVersion(int* version) { return *version = setting("version", VERSION), kOk; }
int cuDeviceGetCount(int* count) { return *count = kDevices, kOk; }
int cuDeviceGet(int* ordinal, int index) { return *ordinal = index, kOk; }
int cuDeviceGetName(char* name, int size, int) { return std::strncpy(name, "stand-in", size), kOk; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = kCapacity, kOk; }
int cuDeviceCanAccessPeer(int* can, int, int) { return *can = 0, kOk; }
int cuDeviceGetPCIBusId(char* text, int size, int index) {
  return std::snprintf(text, size, "0000:0%d:00.0", index + 1), kOk;
}

// By the numbers of CUdevice_attribute. What no architecture fixes is an H100's.
int cuDeviceGetAttribute(int* value, int attribute, int index) {
  const Limits limits = limits_of(architecture());
  const std::map<int, int> known{{1, 1024},
                                 {2, 1024},
                                 {3, 1024},
                                 {4, 64},
                                 {5, INT32_MAX},
                                 {6, 65535},
                                 {7, 65535},
                                 {8, 49152},
                                 {9, 65536},
                                 {10, 32},
                                 {12, 65536},
                                 {13, 1700000},
                                 {16, 132},
                                 {19, 1},
                                 {31, 1},
                                 {33, index + 1},
                                 {36, 2600000},
                                 {37, 5120},
                                 {38, 50 << 20},
                                 {39, limits.threads_per_processor},
                                 {40, 2},
                                 {41, 1},
                                 {75, architecture() / 10},
                                 {76, architecture() % 10},
                                 {81, limits.shared_bytes_per_block + limits.reserved_shared_bytes},
                                 {82, 65536},
                                 {83, 1},
                                 {89, 1},
                                 {91, 1},
                                 {97, limits.shared_bytes_per_block},
                                 {102, 1},
                                 {106, limits.blocks_per_processor},
                                 {111, limits.reserved_shared_bytes},
                                 {115, has_pools()}};
  return *value = known.count(attribute) ? known.at(attribute) : 0, kOk;
}

int cuDevicePrimaryCtxRetain(int** primary, int index) { return *primary = &contexts[index], kOk; }
int cuDevicePrimaryCtxGetState(int, int* flags, int* active) {
  return *flags = 0, *active = 1, kOk;
}
IGNORED(cuDevicePrimaryCtxRelease_v2)
IGNORED(cuDevicePrimaryCtxSetFlags_v2)
int cuCtxGetCurrent(int** current) { return *current = context, kOk; }
int cuCtxSetCurrent(int* current) { return context = current, kOk; }
int cuCtxGetDevice(int* index) { return *index = context ? device() : -1, kOk; }
int cuCtxGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, kOk; }

int cuCtxSynchronize() {
  CALL(nullptr);
  refuse_during_capture(__func__);
  Clock all;
  for (Stream* stream : gpu.streams) {
    if (stream->device == device() && !stream->graph) all.join(stream->clock);
  }
  return gpu.wait(lock, all);
}

int cuStreamCreate(Stream** stream, unsigned is_non_blocking) {
  CALL(nullptr);
  return *stream = gpu.create_stream(device(), !is_non_blocking), kOk;
}

int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

int cuStreamDestroy_v2(Stream* stream) { return stream->is_destroyed = true, kOk; }

int cuStreamGetCtx(void* handle, int** owner) {
  ON_ANY_STREAM(handle);
  return *owner = &contexts[stream->device], kOk;
}

int cuStreamGetDevice(void* handle, int* index) {
  ON_ANY_STREAM(handle);
  return *index = stream->device, kOk;
}

int cuStreamGetFlags(void* handle, unsigned* is_non_blocking) {
  ON_ANY_STREAM(handle);
  return *is_non_blocking = !stream->is_blocking, kOk;
}

int cuStreamSynchronize(void* handle) {
  ON_ANY_STREAM(handle);
  if (stream->graph) return gpu.violate("the host waited for a capture", kCaptureViolated);
  gpu.advance(*stream);
  return gpu.wait(lock, stream->clock);
}

int cuStreamQuery(void* handle) {
  ON_ANY_STREAM(handle);
  return gpu.poll(stream->clock) ? kOk : kNotReady;
}

int cuLaunchHostFunc(void* handle, void (*function)(void*), void* data) {
  ON_ANY_STREAM(handle);
  Operation call{"a host function"};
  call.on_host = [=] { function(data); }, call.kind = Operation::kHostFunction;
  return gpu.enqueue(lock, *stream, call);
}

int cuEventCreate(Event** event, unsigned) {
  CALL(nullptr);
  return *event = new Event{device()}, kOk;
}

IGNORED(cuEventDestroy_v2)

int cuEventRecord(Event* event, void* handle) {
  ON_ANY_STREAM(handle);
  if (event->device != stream->device) {
    return gpu.violate("an event is another device's", kBadHandle);
  }
  gpu.advance(*stream);
  event->clock = stream->clock;
  event->graph = stream->graph;
  return kOk;
}

int cuStreamWaitEvent(void* handle, Event* event, unsigned) {
  ON_ANY_STREAM(handle);
  if (gpu.settings.count("dropped_wait") && gpu.settings["dropped_wait"]-- == 0) return kOk;
  if (event->graph && !stream->graph && !stream->is_legacy) {
    stream->graph = event->graph;
    stream->before_capture = stream->clock;
  }
  if (event->graph != stream->graph) {
    return gpu.violate("a wait crosses a capture's edge", kCaptureViolated);
  }
  gpu.advance(*stream);
  return stream->clock.join(event->clock), kOk;
}

int cuEventQuery(Event* event) {
  CALL(nullptr);
  refuse_during_capture(__func__);
  if (event->graph) return gpu.violate("a captured event was queried", kCaptureViolated);
  return gpu.poll(event->clock) ? kOk : kNotReady;
}

int cuEventSynchronize(Event* event) {
  CALL(nullptr);
  refuse_during_capture(__func__);
  return gpu.wait(lock, event->clock);
}

int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), kOk; }

int cuStreamIsCapturing(void* handle, int* state) {
  ON_ANY_STREAM(handle);
  *state = stream->graph != nullptr;
  return stream->is_legacy && gpu.is_capturing(true) ? kCaptureImplicit : kOk;
}

int cuStreamGetCaptureInfo_v2(void* handle, int* state, Graph** identity, Graph** graph) {
  ON_ANY_STREAM(handle);
  for (Graph** wanted : {identity, graph}) {
    if (wanted) *wanted = stream->graph;
  }
  *state = stream->graph != nullptr;
  return stream->is_legacy && gpu.is_capturing(true) ? kCaptureImplicit : kOk;
}

int cuStreamBeginCapture_v2(void* handle, int) {
  ON_STREAM(handle);
  stream->before_capture = stream->clock;
  return stream->graph = new Graph, kOk;
}

int cuStreamEndCapture(void* handle, Graph** graph) {
  ON_STREAM(handle);
  *graph = stream->graph;
  const Clock end = stream->clock;
  for (Stream* member : gpu.streams) {
    if (member->graph != *graph) continue;
    const uint64_t time = member->clock[member];
    if (time > member->before_capture[member] && !end.follows({{{member, time}}})) {
      gpu.violate("a capture's fork was not joined");
    }
    member->graph = nullptr;
    member->clock = member->before_capture;
  }
  return kOk;
}

int cuGraphGetNodes(Graph* graph, void*, size_t* count) { return *count = graph->size(), kOk; }

int cuGraphLaunch(Graph* graph, void* handle) {
  ON_STREAM(handle);
  const auto replay = std::make_shared<Histories>();
  for (const Placed& node : *graph) gpu.enqueue(lock, *stream, node.operation, &node, replay);
  return kOk;
}

int cuMemGetInfo_v2(size_t* available, size_t* total) {
  return *available = *total = kCapacity, kOk;
}

int cuMemAlloc_v2(char** address, size_t size) {
  CALL(nullptr);
  refuse_during_capture(__func__);
  if (size > kCapacity) return kOutOfMemory;
  return *address = gpu.memory.allocate(size, device(), kDevice), kOk;
}

int cuMemAllocManaged(char** address, size_t size, unsigned) {
  CALL(nullptr);
  return *address = gpu.memory.allocate(size, device(), kManaged), kOk;
}

int cuMemHostAlloc(char** address, size_t size, unsigned) {
  CALL(nullptr);
  refuse_during_capture(__func__);
  return *address = gpu.memory.allocate(size, device(), kPinned), kOk;
}

// With unified addressing, all pinned memory is mapped on every device at its host address.
int cuMemHostGetDevicePointer_v2(char** mapped, char* address, unsigned flags) {
  CALL(nullptr);
  const Allocation* allocation = gpu.memory.find(address);
  if (flags || !allocation || allocation->kind != kPinned) return kInvalidValue;
  return *mapped = address, kOk;
}

// XLA's pool reserves addresses and then maps memory there. Here they have it from the start.
int cuMemAddressReserve(char** address, size_t size) { return cuMemAlloc_v2(address, size); }
int cuMemGetAllocationGranularity(size_t* bytes) { return *bytes = 2 << 20, kOk; }
int cuMemCreate(uint64_t* handle) { return *handle = 1, kOk; }
IGNORED(cuMemMap)
IGNORED(cuMemSetAccess)
IGNORED(cuMemUnmap)
IGNORED(cuMemRelease)
IGNORED(cuMemAddressFree)
IGNORED(cuMemFreeHost)

// Stricter than the driver, which may wait for the device here but doesn't promise to.
int cuMemFree_v2(char* address) {
  CALL(nullptr);
  refuse_during_capture(__func__);
  Allocation* allocation = gpu.memory.find(address);
  gpu.check("a free", {allocation, true, 0, allocation->size}, allocation->history, gpu.seen);
  return allocation->free(), kOk;
}

int cuPointerGetAttribute(int* value, int attribute, void* address) {
  LOCKED;
  const Allocation* allocation = gpu.memory.find(address);
  if (!allocation) return kInvalidValue;
  if (attribute == 2) *value = allocation->kind == kPinned ? 1 : 2;
  if (attribute == 8) *value = allocation->kind == kManaged;
  if (attribute == 9) *value = allocation->device;
  return kOk;
}

static int* owner_of(const void* address) {
  const Allocation* allocation = gpu.memory.find(address);
  return allocation && allocation->kind == kDevice ? &contexts[allocation->device] : nullptr;
}

// As the driver does, it takes pageable memory's bytes at once, and waits to fill them.
static int queue_copy(Lock& lock, Stream* stream, void* destination, const char* source,
                      size_t size) {
  const auto taken = std::make_shared<std::string>(source, gpu.memory.find(source) ? 0 : size);
  gpu.enqueue(lock, *stream,
              {"a copy", [=](Accesses& accesses) {
                 const char* from = taken->empty() ? gpu.memory.reach(source, size, false, accesses)
                                                   : taken->data();
                 std::memmove(gpu.memory.reach(destination, size, true, accesses), from, size);
               }});
  const bool blocks = !gpu.settings["lags"] && !stream->graph && !gpu.memory.find(destination);
  return blocks ? gpu.wait(lock, stream->clock) : kOk;
}

// Any device memory may be a pool's, which is mapped on its own device alone.
int cuMemcpyAsync(void* destination, const char* source, size_t size, void* handle) {
  ON_ANY_STREAM(handle);
  const int *there = owner_of(destination), *here = owner_of(source);
  if (here && there && here != there) {
    return gpu.violate("a copy between GPUs doesn't name their contexts", kInvalidValue);
  }
  return queue_copy(lock, stream, destination, source, size);
}

#define COPY(name)                                                  \
  int name(void* to, const char* from, size_t size, void* handle) { \
    return cuMemcpyAsync(to, from, size, handle);                   \
  }
COPY(cuMemcpyHtoDAsync_v2)
COPY(cuMemcpyDtoHAsync_v2)
COPY(cuMemcpyDtoDAsync_v2)

int cuMemcpyPeerAsync(void* to, int* there, const char* from, int* here, size_t size,
                      void* handle) {
  ON_ANY_STREAM(handle);
  if ((owner_of(to) && owner_of(to) != there) || (owner_of(from) && owner_of(from) != here)) {
    return gpu.violate("a copy between GPUs names the wrong context", kInvalidValue);
  }
  return queue_copy(lock, stream, to, from, size);
}

#define FILL(name, Item)                                                              \
  int name(void* destination, Item value, size_t count, void* handle) {               \
    ON_ANY_STREAM(handle);                                                            \
    auto fill = [=](Accesses& accesses) {                                             \
      char* to = gpu.memory.reach(destination, count * sizeof value, true, accesses); \
      std::fill_n(reinterpret_cast<Item*>(to), count, value);                         \
    };                                                                                \
    return gpu.enqueue(lock, *stream, {"a fill", fill});                              \
  }
FILL(cuMemsetD8Async, uint8_t)
FILL(cuMemsetD16Async, uint16_t)
FILL(cuMemsetD32Async, uint32_t)

// What a framework's own kernel does to copy: one item for each pair of byte offsets.
int stand_in_scatter(char* destination, const char* source, const int64_t* offsets, size_t count,
                     size_t item, void* handle) {
  ON_STREAM(handle);
  auto copy = [=, pairs = std::vector(offsets, offsets + 2 * count)](Accesses& accesses) {
    for (size_t i = 0; i < count; ++i) {
      const char* from = gpu.memory.reach(source + pairs[2 * i + 1], item, false, accesses);
      std::memcpy(gpu.memory.reach(destination + pairs[2 * i], item, true, accesses), from, item);
    }
  };
  return gpu.enqueue(lock, *stream, {"a strided copy", copy});
}

// A kernel that the host computes. Each range is an address, a size and whether it is written.
int stand_in_compute(void (*function)(), const uintptr_t* ranges, size_t count, void* handle) {
  ON_STREAM(handle);
  auto touch = [=, words = std::vector(ranges, ranges + 3 * count)](Accesses& accesses) {
    for (size_t i = 0; i < words.size(); i += 3) {
      gpu.memory.reach(reinterpret_cast<void*>(words[i]), words[i + 1], words[i + 2], accesses);
    }
  };
  return gpu.enqueue(lock, *stream, {"a framework's kernel", touch, function});
}

int stand_in_contents(char** contents, char* address) {
  LOCKED;
  const Allocation* allocation = gpu.memory.find(address);
  return *contents = allocation ? allocation->contents + (address - allocation->address) : address,
         kOk;
}

// Memory that a framework's pool already has.
int stand_in_reserve(char** address, size_t size, int index, Kind kind) {
  LOCKED;
  return *address = gpu.memory.allocate(size, index, kind), kOk;
}

int stand_in_host_access(void* address, int writes) {
  LOCKED;
  Allocation* found = gpu.memory.find(address);
  return gpu.check("the host", {found, writes != 0, 0, found->size}, found->history, gpu.seen), kOk;
}

// The GPU catches up, which the host doesn't know until it asks.
int stand_in_finish() {
  LOCKED;
  for (Stream* stream : gpu.streams) {
    if (!stream->graph) gpu.finished.join(stream->clock);
  }
  return kOk;
}

// One of "lags", "version", "architecture", "pools" and "dropped_wait", or what counts.py sets. A
// negative value unsets it.
int stand_in_set(const char* name, int value) {
  LOCKED;
  return value < 0 ? gpu.settings.erase(name) : gpu.settings[name] = value, kOk;
}

int stand_in_fail_once(const char* name) { return gpu.failing = name, kOk; }

// The log (0), the violations (1) or the launches' counts (2) since they were last taken.
const char* stand_in_take(int which) {
  LOCKED;
  static std::string taken;
  taken.clear();
  taken.swap(which == 2 ? gpu.counts : which ? gpu.violations : gpu.log);
  return taken.c_str();
}
}
