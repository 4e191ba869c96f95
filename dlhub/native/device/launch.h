// Launches the CUDA kernels that dlhub compiles, through the driver alone.
#pragma once

#include "arena.h"
#include "driver.h"

// Where the device, the grid, the block, the shared memory and the parameters are among the words.
// A kernel whose grid may be too long along y or z ends its parameters with an offset for each.
enum { kDeviceWord = 0, kGridWord = 1, kBlockWord = 4, kSharedWord = 7, kParameterWord = 8 };
enum { kMaxGridYZ = 65535, kStaticShared = 1, kMaxDynamicShared = 8, kMaxSharedOfDevice = 97 };

// dlhub/_compiler/cuda/launches.py lays these two out.
typedef struct {
  const void *binary, *ptx;
  void* modules[kMaxDevices];
} DeviceCode;

typedef struct {
  DeviceCode* code;
  const char* name;
  void* functions[kMaxDevices];
  int32_t shared_bytes[kMaxDevices];  // the dynamic shared memory that each may be launched with
} DeviceKernel;

typedef struct {
  unsigned sizes[7];
  void *stream, *attributes;
  unsigned attribute_count;
} LaunchConfig;

// Within a set-up.
static int load_kernel(DeviceKernel* kernel, int device) {
  DeviceCode* code = kernel->code;
  void **module = &code->modules[device], *function = NULL;
  int status = 0;
  if (!*module) {
    status = driver.cuModuleLoadData(module, code->binary);
    if (status && code->ptx) status = driver.cuModuleLoadData(module, code->ptx);
    if (status) *module = NULL;
  }
  if (!status) status = driver.cuModuleGetFunction(&function, *module, kernel->name);
  if (status) {
    return driver_error("dlhub.Error", "load", kernel->name, status,
                        "Update the driver, or compile for this GPU with a toolkit of its version");
  }
  __atomic_store_n(&kernel->functions[device], function, __ATOMIC_RELEASE);
  return 0;
}

// Within a set-up.
static int allow_shared_memory(DeviceKernel* kernel, int device, int64_t bytes) {
  void* function = kernel->functions[device];
  int ordinal = 0, most = 0, fixed = 0;
  driver.cuDeviceGet(&ordinal, device);
  driver.cuDeviceGetAttribute(&most, kMaxSharedOfDevice, ordinal);
  driver.cuFuncGetAttribute(&fixed, kStaticShared, function);
  if (bytes > most - fixed) {
    return raise_error("dlhub.ArgumentError",
                       "%.100s needs %lld bytes of shared memory, and cuda:%d has %d for a block. "
                       "Pass smaller arrays, or schedule it in smaller tiles",
                       kernel->name, (long long)bytes + fixed, device, most);
  }
  const int status = driver.cuFuncSetAttribute(function, kMaxDynamicShared, (int)bytes);
  if (status) {
    return driver_error("RuntimeError", "give shared memory to", kernel->name, status,
                        "Check that no earlier kernel failed");
  }
  __atomic_store_n(&kernel->shared_bytes[device], (int32_t)bytes, __ATOMIC_RELEASE);
  return 0;
}

static int prepare_kernel(DeviceKernel* kernel, int device, int64_t shared_bytes) {
  if (open_device(device)) return -1;
  if (__atomic_load_n(&kernel->functions[device], __ATOMIC_ACQUIRE) &&
      __atomic_load_n(&kernel->shared_bytes[device], __ATOMIC_ACQUIRE) >= shared_bytes) {
    return 0;
  }
  const SetUp set_up = begin_set_up(device);
  int status = kernel->functions[device] ? 0 : load_kernel(kernel, device);
  if (!status && kernel->shared_bytes[device] < shared_bytes) {
    status = allow_shared_memory(kernel, device, shared_bytes);
  }
  end_set_up(set_up);
  return status;
}

// A grid that is too long along y or z goes in pieces. The driver's status.
static int launch_grid(LaunchConfig* config, void* function, int64_t* words, int count) {
  void* parameters[count];
  for (int i = kParameterWord; i < count; ++i) parameters[i - kParameterWord] = &words[i];
  const int64_t rows = config->sizes[1], layers = config->sizes[2];
  int status = 0;
  for (int64_t z = 0; !status && z < layers; z += kMaxGridYZ) {
    for (int64_t y = 0; !status && y < rows; y += kMaxGridYZ) {
      if (y || z) words[count - 2] = y, words[count - 1] = z;
      config->sizes[1] = rows - y < kMaxGridYZ ? rows - y : (int64_t)kMaxGridYZ;
      config->sizes[2] = layers - z < kMaxGridYZ ? layers - z : (int64_t)kMaxGridYZ;
      status = driver.cuLaunchKernelEx(config, function, parameters, NULL);
    }
  }
  return status;
}

// On tvm_ffi's stream for the device. 0, or -1 with tvm_ffi's error set.
static int launch_kernel(DeviceKernel* kernel, int64_t* words, int count) {
  static const int64_t limits[] = {INT32_MAX, INT32_MAX, INT32_MAX, 1024, 1024, 64, INT32_MAX};
  const int device = (int)words[kDeviceWord];
  LaunchConfig config = {{0}, NULL, NULL, 0};
  for (int i = 0; i < kParameterWord - kGridWord; ++i) {
    const int64_t size = words[kGridWord + i];
    if (size > limits[i]) {
      return raise_error(
          "dlhub.ArgumentError",
          "%.100s needs a launch of size %lld, and CUDA allows %lld. Split the arrays",
          kernel->name, (long long)size, (long long)limits[i]);
    }
    config.sizes[i] = size > 0 ? (unsigned)size : kGridWord + i != kSharedWord;  // as TVM does
  }
  if (prepare_kernel(kernel, device, words[kSharedWord])) return -1;
  if (arena.is_measuring) return 0;
  config.stream = stream_of(device);
  void* outer = enter_device(device);
  const int status = launch_grid(&config, kernel->functions[device], words, count);
  leave_device(device, outer);
  const char* remedy = "Check that the stream is alive, and that no earlier kernel failed";
  return status ? driver_error("RuntimeError", "launch", kernel->name, status, remedy) : 0;
}
