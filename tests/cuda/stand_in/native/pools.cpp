// The stand-in driver's stream-ordered allocator. An allocation and a free each count as a write of
// every byte, at their place on the stream, and a graph does them again at each replay.
#include "driver.h"

namespace {

constexpr int kUsedBytes = 7;  // CU_MEMPOOL_ATTR_USED_MEM_CURRENT

struct PoolProperties {
  int allocation_type, handle_types, location_type, device;
};

Pool default_pools[kDevices] = {{0}, {1}};

Operation allocating(Allocation* allocation) {
  return {"an allocation", [=](Accesses& accesses) {
            if (!allocation->is_freed) throw std::runtime_error("its last replay's is not freed");
            allocation->is_freed = false;
            allocation->pool->used_bytes += allocation->size;
            poison(accesses.reach(allocation, allocation->address, allocation->size, true),
                   allocation->size);
          }};
}

Operation freeing(Allocation* allocation) {
  Operation free{"a free", [=](Accesses& accesses) {
                   accesses.reach(allocation, allocation->address, allocation->size, true);
                 }};
  free.after_checks = [=] { allocation->free(); };
  return free;
}

}  // namespace

extern "C" {

int cuDeviceGetDefaultMemPool(Pool** pool, int index) {
  if (!has_pools()) return kNotSupported;
  return *pool = &default_pools[index], kOk;
}

int cuDeviceGetMemPool(Pool** pool, int index) { return cuDeviceGetDefaultMemPool(pool, index); }

int cuMemPoolCreate(Pool** pool, const PoolProperties* properties) {
  LOCKED;
  refuse_during_capture(__func__);
  if (!has_pools()) return kNotSupported;
  const auto [allocation_type, _, location_type, index] = *properties;
  if (allocation_type != 1 || location_type != 1 || index < 0 || index >= kDevices) {
    return kInvalidValue;  // only pinned memory on a device
  }
  return *pool = new Pool{index}, kOk;
}

IGNORED(cuMemPoolDestroy)
IGNORED(cuMemPoolTrimTo)

// The first three are ints that choose how memory is reused. Here it never is.
int cuMemPoolSetAttribute(Pool* pool, int attribute, const uint64_t* value) {
  LOCKED;
  if (attribute < 1 || attribute > 8 || attribute == 5 || attribute == kUsedBytes) {
    return kInvalidValue;
  }
  if (attribute == 4) pool->release_threshold = *value;
  return kOk;
}

int cuMemPoolGetAttribute(Pool* pool, int attribute, uint64_t* value) {
  LOCKED;
  if (attribute != 4 && attribute != kUsedBytes) return kNotSupported;
  return *value = attribute == 4 ? pool->release_threshold : pool->used_bytes, kOk;
}

int cuMemAllocFromPoolAsync(char** address, size_t size, Pool* pool, void* handle) {
  ON_STREAM(handle);
  if (!has_pools()) return kNotSupported;
  if (!stream->graph) refuse_during_capture(__func__);
  if (size > kCapacity) return kOutOfMemory;
  if (!size) return *address = nullptr, kOk;
  Allocation* allocation =
      gpu.memory.find(*address = gpu.memory.allocate(size, pool->device, kDevice));
  allocation->pool = pool, allocation->is_a_graphs = stream->graph, allocation->is_freed = true;
  return gpu.enqueue(lock, *stream, allocating(allocation));
}

// The log names it cuMemAllocFromPoolAsync.
int cuMemAllocAsync(char** address, size_t size, void* handle) {
  return cuMemAllocFromPoolAsync(address, size, &default_pools[context ? device() : 0], handle);
}

int cuMemFreeAsync(char* address, void* handle) {
  ON_STREAM(handle);
  if (!address) return kOk;
  if (!stream->graph) refuse_during_capture(__func__);
  Allocation* allocation = gpu.memory.find(address);
  if (!allocation || allocation->address != address) {
    return gpu.violate("a free of what was not allocated", kInvalidValue);
  }
  if (stream->graph && !allocation->is_a_graphs) {
    return gpu.violate("a graph frees memory that no graph allocated", kInvalidValue);
  }
  return gpu.enqueue(lock, *stream, freeing(allocation));
}
}
