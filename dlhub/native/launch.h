// Launches the CUDA kernels that dlhub compiles, through the driver alone, whose ABI is the same
// for CUDA 12 and 13. The extension includes this, and each saved library compiles it as C.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

enum { kMaxDevices = 64, kCudaDeviceType = 2, kMaxSharedBytes = 8, kDefaultSharedBytes = 48 << 10 };
// Where the device, the grid, the block, the shared memory and the parameters are among the words.
enum { kDeviceWord = 0, kGridWord = 1, kBlockWord = 4, kSharedWord = 7, kParameterWord = 8 };

// dlhub/_compiler/cuda/launches.py lays these two out.
typedef struct {
  const void *binary, *ptx;
  void* modules[kMaxDevices];
} DeviceCode;

typedef struct {
  DeviceCode* code;
  const char* name;
  void* functions[kMaxDevices];
} DeviceKernel;

typedef struct {
  unsigned sizes[7];
  void *stream, *attributes;
  unsigned attribute_count;
} LaunchConfig;

#define DLHUB_LAUNCH_SYMBOLS(X)                      \
  X(cuCtxGetCurrent, void**)                         \
  X(cuCtxSetCurrent, void*)                          \
  X(cuDeviceGet, int*, int)                          \
  X(cuDevicePrimaryCtxRetain, void**, int)           \
  X(cuDriverGetVersion, int*)                        \
  X(cuFuncSetAttribute, void*, int, int)             \
  X(cuGetErrorName, int, const char**)               \
  X(cuInit, unsigned)                                \
  X(cuLaunchKernelEx, void*, void*, void**, void**)  \
  X(cuModuleGetFunction, void**, void*, const char*) \
  X(cuModuleLoadData, void**, const void*)

static struct {
#define X(name, ...) int (*name)(__VA_ARGS__);
  DLHUB_LAUNCH_SYMBOLS(X)
#undef X
  void* (*stream_of)(int type, int device);
  void* contexts[kMaxDevices];
} driver;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static int launch_error(const char* kind, const char* message) {
  typedef void (*Raise)(const char*, const char*);
  ((Raise)dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr"))(kind, message);
  return -1;
}

static int driver_error(const char* kind, const char* action, const DeviceKernel* kernel,
                        int status, const char* remedy) {
  const char* name = "an unknown error";
  int version = 0;
  char message[512];
  driver.cuGetErrorName(status, &name);
  driver.cuDriverGetVersion(&version);
  snprintf(message, sizeof message, "the driver, for CUDA %d.%d, can't %s %.200s: %s. %s",
           version / 1000, version % 1000 / 10, action, kernel->name, name, remedy);
  return launch_error(kind, message);
}

static int connect_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
#define X(name, ...) \
  if (!library || !(*(void**)& driver.name = dlsym(library, #name))) return 0;
  DLHUB_LAUNCH_SYMBOLS(X)
#undef X
  if (driver.cuInit(0)) return 0;
  return (*(void**)&driver.stream_of = dlsym(RTLD_DEFAULT, "TVMFFIEnvGetStream")) != NULL;
}

// Under `loading`. The driver's status.
static int load_kernel(DeviceKernel* kernel, int device, int64_t shared_bytes) {
  DeviceCode* code = kernel->code;
  void **context = &driver.contexts[device], **module = &code->modules[device];
  void *outer = NULL, *function = NULL;
  int ordinal, status = driver.cuDeviceGet(&ordinal, device);
  if (!status && !*context) status = driver.cuDevicePrimaryCtxRetain(context, ordinal);
  if (status) return status;
  driver.cuCtxGetCurrent(&outer);
  driver.cuCtxSetCurrent(*context);
  if (!*module) {
    status = driver.cuModuleLoadData(module, code->binary);
    if (status && code->ptx) status = driver.cuModuleLoadData(module, code->ptx);
    if (status) *module = NULL;
  }
  if (!status) status = driver.cuModuleGetFunction(&function, *module, kernel->name);
  if (!status && shared_bytes >= kDefaultSharedBytes) {
    status = driver.cuFuncSetAttribute(function, kMaxSharedBytes, (int)shared_bytes);
  }
  driver.cuCtxSetCurrent(outer);
  if (!status) __atomic_store_n(&kernel->functions[device], function, __ATOMIC_RELEASE);
  return status;
}

static int prepare_kernel(DeviceKernel* kernel, int device, int64_t shared_bytes) {
  pthread_mutex_lock(&loading);
  const int is_connected = driver.stream_of || connect_driver();
  const int status = is_connected ? load_kernel(kernel, device, shared_bytes) : 0;
  pthread_mutex_unlock(&loading);
  if (!is_connected) {
    return launch_error("dlhub.Error", "a kernel needs a driver for CUDA 12 or later. Install one");
  }
  const char* remedy = "Update the driver, or compile for this GPU with a toolkit of its version";
  return status ? driver_error("dlhub.Error", "load", kernel, status, remedy) : 0;
}

// On tvm_ffi's stream for the device. 0, or -1 with tvm_ffi's error set.
__attribute__((visibility("hidden"))) int dlhub_launch_kernel(DeviceKernel* kernel, int64_t* words,
                                                              int count) {
  static const int64_t limits[] = {INT32_MAX, 65535, 65535, 1024, 1024, 64, INT32_MAX};
  const int device = (int)words[kDeviceWord];
  LaunchConfig config = {{0}, NULL, NULL, 0};
  for (int i = 0; i < kParameterWord - kGridWord; ++i) {
    const int64_t size = words[kGridWord + i];
    if (size > limits[i]) {
      char message[256];
      snprintf(message, sizeof message,
               "%.100s needs a launch of size %lld, and CUDA allows %lld. Split the arrays",
               kernel->name, (long long)size, (long long)limits[i]);
      return launch_error("dlhub.ArgumentError", message);
    }
    config.sizes[i] = size > 0 ? (unsigned)size : kGridWord + i != kSharedWord;  // as TVM does
  }
  if (device < 0 || device >= kMaxDevices) {
    return launch_error("dlhub.Error", "a kernel runs on cuda:0 to cuda:63. Use a lower index");
  }
  if (!__atomic_load_n(&kernel->functions[device], __ATOMIC_ACQUIRE) &&
      prepare_kernel(kernel, device, words[kSharedWord])) {
    return -1;
  }
  void *parameters[count], *outer = NULL, *context = driver.contexts[device];
  for (int i = kParameterWord; i < count; ++i) parameters[i - kParameterWord] = &words[i];
  config.stream = driver.stream_of(kCudaDeviceType, device);
  driver.cuCtxGetCurrent(&outer);
  if (outer != context) driver.cuCtxSetCurrent(context);
  const int status = driver.cuLaunchKernelEx(&config, kernel->functions[device], parameters, NULL);
  if (outer != context) driver.cuCtxSetCurrent(outer);
  const char* remedy = "Check that the stream is alive, and that no earlier kernel failed";
  return status ? driver_error("RuntimeError", "launch", kernel, status, remedy) : 0;
}
