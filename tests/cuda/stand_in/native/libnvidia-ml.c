// A stand-in for NVML, which XLA and torch ask for the devices when they start.
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, const char** device) {
  return *device = bus, 0;
}
const char* nvmlErrorString(int status) { return "the stand-in lacks it"; }
