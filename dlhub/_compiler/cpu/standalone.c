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

/* Which version of each function runs: 0 for any CPU, 1 for x86-64-v3, 2 for v4. See levels.py. */
int32_t __dlhub_level;

#ifdef __x86_64__
#include <cpuid.h>

static int has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

__attribute__((constructor)) static void find_level(void) {
  unsigned basic, extended, recent, saved, a, b, c, d;
  if (__get_cpuid_max(0, NULL) < 7) return;
  __cpuid(1, a, b, basic, d);
  __cpuid(0x80000001, a, b, extended, d);
  __cpuid_count(7, 0, a, recent, c, d);
  if (!has(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B) ||
      !has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE) ||
      !has(extended, bit_LAHF_LM | bit_LZCNT) || !has(recent, bit_AVX2 | bit_BMI | bit_BMI2)) {
    return;
  }
  /* The system must also save the wide registers when it switches threads. */
  const unsigned ymm = 0x06, zmm = 0xe6;
  const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  __dlhub_level = has(saved, zmm) && has(recent, avx512) ? 2 : has(saved, ymm);
}
#endif
