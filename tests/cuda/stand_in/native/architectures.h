// What a GPU allows, from the table of compute capabilities in NVIDIA's CUDA Programming Guide.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

constexpr size_t kDefaultSharedBytes = 48 << 10;  // static and dynamic together, with no opt-in
constexpr size_t kMaxLocalBytes = 512 << 10;
constexpr size_t kRegistersPerBlock = 65536;

struct Limits {
  int shared_bytes_per_block;  // for a function that opts in
  int reserved_shared_bytes;   // what the system keeps of each block's
  int threads_per_processor, blocks_per_processor;
};

inline Limits limits_of(int architecture) {
  if (architecture < 70) return {48 << 10, 0, 2048, 32};
  if (architecture < 75) return {96 << 10, 0, 2048, 32};
  if (architecture < 80) return {64 << 10, 0, 1024, 16};
  if (architecture == 80) return {163 << 10, 1024, 2048, 32};
  if (architecture == 87) return {163 << 10, 1024, 1536, 16};
  if (architecture < 89) return {99 << 10, 1024, 1536, 16};
  if (architecture == 89 || architecture >= 120) return {99 << 10, 1024, 1536, 24};
  if (architecture == 110) return {227 << 10, 1024, 1536, 24};
  return {227 << 10, 1024, 2048, 32};
}

// `ptx_version` is 81 for PTX 8.1, which came with CUDA 12.1.
inline size_t max_parameter_bytes(int architecture, int ptx_version) {
  return architecture >= 70 && ptx_version >= 81 ? 32764 : 4096;
}

// A warp takes its registers 8 a thread at a time, from one of the processor's 4 partitions.
inline size_t max_threads_with(size_t registers) {
  const size_t per_warp = (registers + 7) / 8 * 8 * 32;
  return registers ? kRegistersPerBlock / 4 / per_warp * 4 * 32 : 1024;
}

// How many blocks fit on a processor at once. `registers` is 0 if it isn't known.
inline size_t resident_blocks(Limits limits, size_t threads, size_t registers,
                              size_t shared_bytes) {
  const size_t whole_warps = (threads + 31) / 32 * 32, reserved = limits.reserved_shared_bytes;
  const size_t by_registers = registers ? max_threads_with(registers) : SIZE_MAX;
  return std::min(
      {size_t(limits.blocks_per_processor),
       std::min<size_t>(limits.threads_per_processor, by_registers) / whole_warps,
       (limits.shared_bytes_per_block + reserved) / std::max<size_t>(shared_bytes + reserved, 1)});
}
