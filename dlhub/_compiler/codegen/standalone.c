/* Linked into every library, so that it runs where dlhub is not the loader: on one thread, with
 * the C library's memory. dlhub's loader replaces the table. See runtime.py. */
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  void* barrier;
  int32_t count;
} Slices;
typedef int (*Loop)(int slice, Slices* slices, void* closure);
typedef int (*Launch)(Loop loop, void* closure, int slices);

static int launch(Loop loop, void* closure, int slices) {
  Slices whole = {NULL, 1};
  (void)slices;
  return loop(0, &whole, closure);
}

static int64_t plan(Launch* slot, int64_t iterations, double nanoseconds) {
  (void)iterations, (void)nanoseconds;
  *slot = launch;
  return 1;
}

/* What comes before the memory itself. */
typedef struct Block {
  _Alignas(64) struct Block* older;
} Block;
static _Thread_local Block* newest;
static _Thread_local int64_t count;

static void* allocate(double bytes) {
  void* memory;
  if (!(bytes < 0x1p53)) return NULL;
  if (posix_memalign(&memory, 64, sizeof(Block) + (bytes > 0 ? (size_t)bytes : 0))) return NULL;
  ((Block*)memory)->older = newest;
  newest = memory, ++count;
  return newest + 1;
}

static void release(void* memory) {
  Block *block = (Block*)memory - 1, **link = &newest;
  while (*link != block) link = &(*link)->older;
  *link = block->older, --count;
  free(block);
}

static int64_t held(void) { return count; }

static void unwind(int64_t kept) {
  while (count > kept) release(newest + 1);
}

typedef void (*Function)(void);
static const Function table[] = {(Function)plan, (Function)allocate, (Function)release,
                                 (Function)held, (Function)unwind};
const Function* __dlhub_runtime = table;
