// A stand-in for libcudart on top of the stand-in driver, as far as TVM and the frameworks use it.
#include <driver_types.h>

#include <cstdint>
#include <cstring>
#include <map>

extern "C" {

int cuCtxGetDevice(int*), cuCtxSetCurrent(void*), cuDevicePrimaryCtxRetain(void**, int);
int cuDeviceGetAttribute(int*, int, int), cuDeviceTotalMem_v2(size_t*, int);
int cuPointerGetAttribute(int*, int, void*), cuGetErrorName(int, const char**);
int stand_in_launch_built_in(const char*, void*);

int cudaSetDevice(int device) {
  void* context;
  cuDevicePrimaryCtxRetain(&context, device);
  return cuCtxSetCurrent(context);
}

int cudaGetDevice(int* device) {
  cuCtxGetDevice(device);
  return *device = *device < 0 ? 0 : *device, 0;
}

static void make_a_context_current() {
  int device;
  cudaGetDevice(&device);
  cudaSetDevice(device);
}

static void* context_of(int device) {
  void* context;
  return cuDevicePrimaryCtxRetain(&context, device), context;
}

// Up to six arguments, each an integer or a pointer, are passed on in `order`.
using Word = uintptr_t;
#define FORWARD(name, to, order)                             \
  int driver_##name(Word...) __asm__(#to);                   \
  int name(Word a, Word b, Word c, Word d, Word e, Word f) { \
    return make_a_context_current(), driver_##name order;    \
  }
#define SAME(name, to) FORWARD(name, to, (a, b, c, d, e))
#define WITHOUT_CONTEXT(name, to)          \
  int driver_##name(Word...) __asm__(#to); \
  int name(Word a, Word b, Word c, Word d, Word e) { return driver_##name(a, b, c, d, e); }
#define IGNORED(name) \
  int name() { return 0; }

WITHOUT_CONTEXT(cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer)
WITHOUT_CONTEXT(cudaDeviceGetAttribute, cuDeviceGetAttribute)
WITHOUT_CONTEXT(cudaDriverGetVersion, cuDriverGetVersion)
WITHOUT_CONTEXT(cudaGetDeviceCount, cuDeviceGetCount)
WITHOUT_CONTEXT(cudaGetDriverEntryPointByVersion, cuGetProcAddress_v2)
WITHOUT_CONTEXT(cudaGraphGetNodes, cuGraphGetNodes)
WITHOUT_CONTEXT(cudaStreamDestroy, cuStreamDestroy_v2)
WITHOUT_CONTEXT(cudaThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)
SAME(cudaDeviceGetStreamPriorityRange, cuCtxGetStreamPriorityRange)
SAME(cudaDeviceSynchronize, cuCtxSynchronize)
SAME(cudaEventCreate, cuEventCreate)
SAME(cudaEventCreateWithFlags, cuEventCreate)
SAME(cudaEventQuery, cuEventQuery)
SAME(cudaEventRecord, cuEventRecord)
SAME(cudaEventRecordWithFlags, cuEventRecord)
SAME(cudaEventSynchronize, cuEventSynchronize)
SAME(cudaGraphLaunch, cuGraphLaunch)
SAME(cudaHostAlloc, cuMemHostAlloc)
SAME(cudaLaunchHostFunc, cuLaunchHostFunc)
SAME(cudaMalloc, cuMemAlloc_v2)
SAME(cudaMallocHost, cuMemHostAlloc)
SAME(cudaMallocManaged, cuMemAllocManaged)
SAME(cudaMemGetInfo, cuMemGetInfo_v2)
SAME(cudaMemsetAsync, cuMemsetD8Async)
SAME(cudaStreamBeginCapture, cuStreamBeginCapture_v2)
SAME(cudaStreamCreateWithFlags, cuStreamCreate)
SAME(cudaStreamCreateWithPriority, cuStreamCreate)
SAME(cudaStreamEndCapture, cuStreamEndCapture)
SAME(cudaStreamGetCaptureInfo, cuStreamGetCaptureInfo_v2)
SAME(cudaStreamGetDevice, cuStreamGetDevice)
SAME(cudaStreamGetFlags, cuStreamGetFlags)
SAME(cudaStreamIsCapturing, cuStreamIsCapturing)
SAME(cudaStreamQuery, cuStreamQuery)
SAME(cudaStreamSynchronize, cuStreamSynchronize)
SAME(cudaStreamWaitEvent, cuStreamWaitEvent)
FORWARD(cudaMemcpyAsync, cuMemcpyAsync, (a, b, c, e))
FORWARD(cudaMemcpyPeerAsync, cuMemcpyPeerAsync, (a, context_of(b), c, context_of(d), e, f))
FORWARD(cudaStreamCreate, cuStreamCreate, (a, 0))
IGNORED(cudaEventDestroy)
IGNORED(cudaFreeHost)
IGNORED(cudaGetLastError)
IGNORED(cudaGraphDestroy)
IGNORED(cudaGraphExecDestroy)
IGNORED(cudaPeekAtLastError)

int cuMemFree_v2(Word);

int cudaFree(Word address) {
  make_a_context_current();
  return address ? driver_cudaDeviceSynchronize(0) | cuMemFree_v2(address) : 0;
}

int cudaMemcpy(Word to, Word from, Word size) {
  return cudaMemcpyAsync(to, from, size, 0, 0, 0) | driver_cudaStreamSynchronize(0);
}

int cudaGraphInstantiate(void** executable, void* graph) { return *executable = graph, 0; }
int cudaGraphInstantiateWithFlags(void** executable, void* graph) { return *executable = graph, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = VERSION, 0; }

const char* cudaGetErrorName(int status) {
  const char* name;
  return cuGetErrorName(status, &name), name;
}
const char* cudaGetErrorString(int status) { return cudaGetErrorName(status); }

int cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  *found = {};
  std::strcpy(found->name, "stand-in");
  cuDeviceTotalMem_v2(&found->totalGlobalMem, device);
  const std::map<int*, cudaDeviceAttr> fields{
      {&found->major, cudaDevAttrComputeCapabilityMajor},
      {&found->minor, cudaDevAttrComputeCapabilityMinor},
      {&found->multiProcessorCount, cudaDevAttrMultiProcessorCount},
      {&found->warpSize, cudaDevAttrWarpSize},
      {&found->maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock},
      {&found->maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor},
      {&found->unifiedAddressing, cudaDevAttrUnifiedAddressing}};
  for (auto [field, attribute] : fields) cuDeviceGetAttribute(field, attribute, device);
  for (int axis = 0; axis < 3; ++axis) {
    cuDeviceGetAttribute(&found->maxThreadsDim[axis], cudaDevAttrMaxBlockDimX + axis, device);
    cuDeviceGetAttribute(&found->maxGridSize[axis], cudaDevAttrMaxGridDimX + axis, device);
  }
  return found->sharedMemPerBlock = 48 << 10, 0;
}

int cudaPointerGetAttributes(cudaPointerAttributes* found, void* address) {
  int type, is_managed;
  *found = {};
  if (cuPointerGetAttribute(&type, 2, address)) return found->device = cudaInvalidDeviceId, 0;
  cuPointerGetAttribute(&is_managed, 8, address);
  found->type = is_managed ? cudaMemoryTypeManaged : cudaMemoryType(type);
  found->devicePointer = address;
  return cuPointerGetAttribute(&found->device, 9, address);
}

// How nvcc's code registers and launches the kernels that are built into it.
static auto& kernel_names = *new std::map<const void*, const char*>;
static thread_local void* launch_stream;

IGNORED(__cudaRegisterFatBinary)
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaUnregisterFatBinary)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaRegisterManagedVar)
IGNORED(__cudaInitModule)
void __cudaRegisterFunction(void*, void* kernel, char*, char* name) { kernel_names[kernel] = name; }
int __cudaGetKernel(void** handle, void* kernel) { return *handle = kernel, 0; }
int __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) {
  return launch_stream = stream, 0;
}
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) {
  return *stream = launch_stream, 0;
}

int cudaLaunchKernel(void* kernel, dim3, dim3, void**, size_t, void* stream) {
  return make_a_context_current(), stand_in_launch_built_in(kernel_names[kernel], stream);
}
int __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, void*)
    __attribute__((alias("cudaLaunchKernel")));
}
