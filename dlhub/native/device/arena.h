// The scratch memory of one call on a GPU: one block, in which buffers take turns by lifetime.
//
// A function that has such buffers runs twice. First it only measures: nothing is launched, and the
// highest offset that a buffer reaches is the size of the block. Then it runs in a block of that
// size, where each buffer gets the same offset. A caller that has a memory pool makes the two runs
// itself. For any other the function makes both, with a block from the driver.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { kArenaAlignment = 256, kOutOfMemoryStatus = 2 };

typedef struct {
  int64_t start, end;
} ArenaSpan;

static __thread struct {
  int depth;  // of the calls that share it, as a model's kernels do
  int is_measuring, is_drivers, device;
  uintptr_t base;
  int64_t size;
  ArenaSpan* spans;  // those in use, in order
  int count, room;
} arena;

// 1 if this call is the outermost. It is then measuring.
static int open_arena(void) {
  if (arena.depth++) return 0;
  arena.base = kArenaAlignment;  // so that no buffer's address is null
  return arena.is_measuring = 1;
}

static void place_arena(void* block, int64_t size) {
  arena.base = (uintptr_t)block, arena.size = size;
  arena.is_measuring = arena.count = 0;
}

// Takes the status of the run that measured, and gives the next.
static int place_arena_by_driver(int status) {
  void* block = NULL;
  if (status) return status;
  if (arena.size) {
    if (open_device(arena.device)) return -1;
    void* outer = enter_device(arena.device);
    status = driver.cuMemAllocAsync(&block, arena.size, stream_of(arena.device));
    leave_device(arena.device, outer);
  }
  if (status == kOutOfMemoryStatus) {
    return raise_error(
        "dlhub.OutOfMemoryError",
        "the call's intermediate arrays take %lld bytes, and do not fit in memory on "
        "cuda:%d. Pass smaller arrays, or empty the frameworks' caches",
        (long long)arena.size, arena.device);
  }
  if (status) {
    return driver_error("RuntimeError", "allocate", "scratch memory", status,
                        "Check that the stream is alive, and that no earlier kernel failed");
  }
  place_arena(block, arena.size);
  arena.is_drivers = block != NULL;
  return 0;
}

static void close_arena(void) {
  if (--arena.depth) return;
  if (arena.is_drivers) {
    void* outer = enter_device(arena.device);
    driver.cuMemFreeAsync((void*)arena.base, stream_of(arena.device));
    leave_device(arena.device, outer);
  }
  free(arena.spans);
  memset(&arena, 0, sizeof arena);
}

// The first gap that is large enough, or null. A double can't overflow.
static void* take_from_arena(int device, double bytes) {
  if (!(bytes < 0x1p53)) return NULL;
  const int64_t size = ((bytes > 1 ? (int64_t)bytes : 1) + kArenaAlignment - 1) & -kArenaAlignment;
  int64_t start = 0;
  int at = 0;
  while (at < arena.count && arena.spans[at].start - start < size) start = arena.spans[at++].end;
  if (start + size > arena.size) {
    if (!arena.is_measuring || start >> 53) return NULL;
    arena.size = start + size;
  }
  if (arena.count == arena.room) {
    void* grown = realloc(arena.spans, (2 * arena.room + 16) * sizeof(ArenaSpan));
    if (!grown) return NULL;
    arena.spans = (ArenaSpan*)grown, arena.room = 2 * arena.room + 16;
  }
  memmove(arena.spans + at + 1, arena.spans + at, (arena.count++ - at) * sizeof(ArenaSpan));
  arena.spans[at].start = start, arena.spans[at].end = start + size;
  arena.device = device;
  return (void*)(arena.base + start);
}

static void return_to_arena(void* buffer) {
  int at = 0;
  while (arena.base + arena.spans[at].start != (uintptr_t)buffer) ++at;
  memmove(arena.spans + at, arena.spans + at + 1, (--arena.count - at) * sizeof(ArenaSpan));
}
