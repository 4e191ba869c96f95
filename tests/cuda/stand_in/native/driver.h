// What the stand-in driver's entry points share.
#pragma once

#include "architectures.h"
#include "model.h"

constexpr size_t kCapacity = size_t{1} << 30;

inline Model& gpu = *new Model;
inline int contexts[kDevices];
inline thread_local int* context = nullptr;
inline thread_local int capture_mode = 0;

inline int device() { return context - contexts; }

inline int setting(const char* name, int otherwise) {
  return gpu.settings.count(name) ? gpu.settings.at(name) : otherwise;
}

inline int architecture() { return setting("architecture", 90); }
inline bool has_pools() { return setting("pools", 1); }

inline Stream* resolve(void* handle) {
  static thread_local Stream* per_thread[kDevices];
  const auto number = reinterpret_cast<uintptr_t>(handle);
  if (number < 2) return gpu.legacy[device()];
  if (number == 2) {
    Stream*& own = per_thread[device()];
    return own ? own : own = gpu.create_stream(device(), true);
  }
  auto* stream = static_cast<Stream*>(handle);
  if (!gpu.streams.count(stream)) return nullptr;
  if (stream->is_destroyed) gpu.violate("a destroyed stream was used");
  return stream->is_destroyed ? nullptr : stream;
}

inline void refuse_during_capture(const std::string& name) {
  constexpr int kRelaxed = 2;
  if (gpu.is_capturing() && capture_mode != kRelaxed) gpu.violate(name + " would end a capture");
}

#define LOCKED Lock lock(gpu.mutex)
// Logs the call, which needs a context.
#define CALL(handle)                                                                         \
  LOCKED;                                                                                    \
  if (!context) return gpu.violate(std::string(__func__) + " has no context", kNoContext);   \
  gpu.log += std::string(__func__) + " " + std::to_string(device()) + " " +                  \
             std::to_string(reinterpret_cast<uintptr_t>(static_cast<void*>(handle))) + "\n"; \
  if (gpu.failing == __func__) return gpu.failing.clear(), kLaunchFailed
#define ON_ANY_STREAM(handle)       \
  CALL(handle);                     \
  Stream* stream = resolve(handle); \
  if (!stream) return kBadHandle
#define ON_STREAM(handle)         \
  ON_ANY_STREAM(handle);          \
  if (stream->device != device()) \
  return gpu.violate(std::string(__func__) + " is on another device's stream", kBadHandle)
// Accepted, with nothing to model.
#define IGNORED(name) \
  int name() { return kOk; }
