// The memory that generated code keeps its intermediate values in. Each thread has its own.
#pragma once

#include <cstdint>

namespace dlhub::scratch {

// Uninitialised memory on 64 bytes, or null if there is none. A double can't overflow.
void* allocate(double bytes) noexcept;
void release(void* memory) noexcept;

// How many blocks this thread holds.
int64_t held() noexcept;
// Releases the newest blocks until `count` are left, for code that has returned early.
void unwind(int64_t count) noexcept;

}  // namespace dlhub::scratch
