// The CUDA driver, as generated code uses it. Its ABI is the same for CUDA 12 and 13.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

enum { kMaxDevices = 64, kCudaDeviceType = 2, kRelaxedCaptureMode = 2 };

#define DLHUB_DRIVER_SYMBOLS(X)                      \
  X(cuCtxGetCurrent, void**)                         \
  X(cuCtxSetCurrent, void*)                          \
  X(cuDeviceGet, int*, int)                          \
  X(cuDeviceGetAttribute, int*, int, int)            \
  X(cuDevicePrimaryCtxRetain, void**, int)           \
  X(cuDriverGetVersion, int*)                        \
  X(cuFuncGetAttribute, int*, int, void*)            \
  X(cuFuncSetAttribute, void*, int, int)             \
  X(cuGetErrorName, int, const char**)               \
  X(cuInit, unsigned)                                \
  X(cuLaunchKernelEx, void*, void*, void**, void**)  \
  X(cuMemAllocAsync, void**, size_t, void*)          \
  X(cuMemFreeAsync, void*, void*)                    \
  X(cuMemHostAlloc, void**, size_t, unsigned)        \
  X(cuModuleGetFunction, void**, void*, const char*) \
  X(cuModuleLoadData, void**, const void*)           \
  X(cuThreadExchangeStreamCaptureMode, int*)

static struct {
#define X(name, ...) int (*name)(__VA_ARGS__);
  DLHUB_DRIVER_SYMBOLS(X)
#undef X
  void* (*stream_of)(int type, int device);
  void* contexts[kMaxDevices];
} driver;
// Held while anything is set up for the first time.
static pthread_mutex_t setting_up = PTHREAD_MUTEX_INITIALIZER;

// Sets tvm_ffi's error, and gives the status of a packed function that has failed.
static int raise_error(const char* kind, const char* format, ...) {
  typedef void (*Raise)(const char*, const char*);
  char message[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  ((Raise)dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr"))(kind, message);
  return -1;
}

static int driver_error(const char* kind, const char* action, const char* subject, int status,
                        const char* remedy) {
  const char* name = "an unknown error";
  int version = 0;
  driver.cuGetErrorName(status, &name);
  driver.cuDriverGetVersion(&version);
  return raise_error(kind, "the driver, for CUDA %d.%d, can't %s %.200s: %s. %s", version / 1000,
                     version % 1000 / 10, action, subject, name, remedy);
}

static int connect_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
#define X(name, ...) \
  if (!library || !(*(void**)& driver.name = dlsym(library, #name))) return 0;
  DLHUB_DRIVER_SYMBOLS(X)
#undef X
  if (driver.cuInit(0)) return 0;
  return (*(void**)&driver.stream_of = dlsym(RTLD_DEFAULT, "TVMFFIEnvGetStream")) != NULL;
}

// Under `setting_up`.
static int retain_context(int device) {
  if (!driver.stream_of && !connect_driver()) {
    return raise_error("dlhub.Error", "a kernel needs a driver for CUDA 12 or later. Install one");
  }
  void* context = NULL;
  int ordinal, status = driver.cuDeviceGet(&ordinal, device);
  if (!status) status = driver.cuDevicePrimaryCtxRetain(&context, ordinal);
  if (status) return driver_error("dlhub.Error", "open", "the GPU", status, "Check nvidia-smi");
  __atomic_store_n(&driver.contexts[device], context, __ATOMIC_RELEASE);
  return 0;
}

// Makes a device usable. 0, or -1 with tvm_ffi's error set.
static int open_device(int device) {
  if (device < 0 || device >= kMaxDevices) {
    return raise_error("dlhub.Error", "a kernel runs on cuda:0 to cuda:63. Use a lower index");
  }
  if (__atomic_load_n(&driver.contexts[device], __ATOMIC_ACQUIRE)) return 0;
  pthread_mutex_lock(&setting_up);
  const int status = driver.contexts[device] ? 0 : retain_context(device);
  pthread_mutex_unlock(&setting_up);
  return status;
}

// Makes an open device current, and gives the context for `leave_device` to restore.
static void* enter_device(int device) {
  void* outer = NULL;
  driver.cuCtxGetCurrent(&outer);
  if (outer != driver.contexts[device]) driver.cuCtxSetCurrent(driver.contexts[device]);
  return outer;
}

static void leave_device(int device, void* outer) {
  if (outer != driver.contexts[device]) driver.cuCtxSetCurrent(outer);
}

// tvm_ffi's stream for an open device, which is where all work goes.
static void* stream_of(int device) { return driver.stream_of(kCudaDeviceType, device); }

// Surrounds work that is done once. It may come while XLA is capturing, and is no part of the
// graph.
typedef struct {
  void* outer;
  int device, capture_mode;
} SetUp;

static SetUp begin_set_up(int device) {
  pthread_mutex_lock(&setting_up);
  SetUp set_up = {enter_device(device), device, kRelaxedCaptureMode};
  driver.cuThreadExchangeStreamCaptureMode(&set_up.capture_mode);
  return set_up;
}

static void end_set_up(SetUp set_up) {
  driver.cuThreadExchangeStreamCaptureMode(&set_up.capture_mode);
  leave_device(set_up.device, set_up.outer);
  pthread_mutex_unlock(&setting_up);
}
