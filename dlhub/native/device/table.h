// What the host code of a CUDA kernel calls. See dlhub/_compiler/cuda/runtime.py.
//
// The headers of this folder are both C and C++. The extension includes them, and each saved
// library compiles them too, so that it also runs where dlhub is not the loader.
#pragma once

#include "arena.h"
#include "faults.h"
#include "launch.h"

typedef void (*DeviceFunction)(void);

// Saved libraries call through this table, so it may only grow.
#define DLHUB_DEVICE_TABLE(fault_word)    \
  {(DeviceFunction)launch_kernel,         \
   (DeviceFunction)open_arena,            \
   (DeviceFunction)place_arena_by_driver, \
   (DeviceFunction)close_arena,           \
   (DeviceFunction)take_from_arena,       \
   (DeviceFunction)return_to_arena,       \
   (DeviceFunction)fault_word}

#ifndef __cplusplus
// With no dlhub around it, a kernel itself raises what an earlier one has reported.
static int64_t fault_word_unless_set(int device, uint32_t number, const char* format) {
  return raise_fault(device) ? 0 : fault_word(device, number, format);
}

static const DeviceFunction device_table[] = DLHUB_DEVICE_TABLE(fault_word_unless_set);
const DeviceFunction* __dlhub_device = device_table;
#endif
