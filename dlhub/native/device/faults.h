// How a GPU thread reports a bad index or divisor without making the host wait.
//
// Each device has a word of host memory that its kernels can write. A thread stores the number of
// a message in the upper half, and the bad value in the lower. A later call finds it, and raises.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { kMessageBuckets = 256, kPortableAndMapped = 3 };

// A copy, since the code that it came with may be gone when it is wanted.
typedef struct FaultMessage {
  struct FaultMessage* next;
  uint32_t number;
  char* format;  // with one %s, for the value
} FaultMessage;

static uint64_t* fault_words;
static FaultMessage* fault_messages[kMessageBuckets];

static const char* fault_format(uint32_t number) {
  FaultMessage* each = __atomic_load_n(&fault_messages[number % kMessageBuckets], __ATOMIC_ACQUIRE);
  while (each && each->number != number) each = each->next;
  return each ? each->format : NULL;
}

// Within a set-up. The driver's status.
static int add_fault_message(uint32_t number, const char* format) {
  if (!fault_words) {
    void* words;
    const size_t size = kMaxDevices * sizeof *fault_words;
    const int status = driver.cuMemHostAlloc(&words, size, kPortableAndMapped);
    if (status) return status;
    __atomic_store_n(&fault_words, (uint64_t*)memset(words, 0, size), __ATOMIC_RELEASE);
  }
  FaultMessage **bucket = &fault_messages[number % kMessageBuckets],
               *added = (FaultMessage*)malloc(sizeof *added + strlen(format) + 1);
  if (!added) return 2;  // as the driver says that it is out of memory
  added->next = *bucket, added->number = number, added->format = strcpy((char*)(added + 1), format);
  __atomic_store_n(bucket, added, __ATOMIC_RELEASE);
  return 0;
}

// The address of the word, for a kernel that may report this message. 0 with tvm_ffi's error set.
static int64_t fault_word(int device, uint32_t number, const char* format) {
  if (open_device(device)) return 0;
  if (!fault_format(number)) {
    const SetUp set_up = begin_set_up(device);
    const int status = add_fault_message(number, format);
    end_set_up(set_up);
    if (status) {
      driver_error("dlhub.Error", "allocate", "pinned memory", status, "Free some memory");
      return 0;
    }
  }
  return (int64_t)(fault_words + device);
}

static int has_fault(int device) {
  uint64_t* words = __atomic_load_n(&fault_words, __ATOMIC_ACQUIRE);
  return words && device < kMaxDevices && __atomic_load_n(words + device, __ATOMIC_RELAXED);
}

// 0, or -1 with tvm_ffi's error set to what a kernel has reported since the last time.
static int raise_fault(int device) {
  const uint64_t word =
      has_fault(device) ? __atomic_exchange_n(fault_words + device, 0, __ATOMIC_RELAXED) : 0;
  if (!word) return 0;
  const int32_t value = (int32_t)word;
  char text[32];
  snprintf(text, sizeof text, "%d%s", value,
           value == INT32_MAX ? " or more" : (value == INT32_MIN ? " or less" : ""));
  return raise_error("dlhub.ArgumentError", fault_format(word >> 32), text);
}
