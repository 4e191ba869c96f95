#include "runtime/scratch.h"

#include <atomic>
#include <cstddef>

#include "repack/repack.h"

namespace dlhub::scratch {
namespace {

// malloc returns large blocks to the system, and each call would fault their pages in again. So a
// thread keeps its last few, while all threads together keep no more than this.
constexpr size_t kMaxSpareBytes = size_t{32} << 20;
constexpr int kMaxSpares = 8;
constexpr double kImpossible = 0x1p53;
std::atomic<size_t> spare_bytes{0};

// What comes before the memory itself.
struct alignas(64) Block {
  Block* older;
  size_t bytes;
};

// Blocks, newest first.
struct List {
  void push(Block* block) {
    block->older = newest;
    newest = block;
    ++count;
  }

  template <class Test>
  Block* take(Test is_wanted) {
    for (Block** link = &newest; Block* block = *link; link = &block->older) {
      if (!is_wanted(block)) continue;
      *link = block->older;
      --count;
      return block;
    }
    return nullptr;
  }

  Block* newest = nullptr;
  int64_t count = 0;
};

// The blocks that a thread has finished with.
class Spares {
 public:
  ~Spares() {
    while (drop_oldest()) continue;
  }

  Block* take(size_t bytes) {
    Block* block = list_.take([&](Block* b) { return bytes <= b->bytes && b->bytes <= 2 * bytes; });
    if (block) spare_bytes -= block->bytes;
    return block;
  }

  void keep(Block* block) {
    if (block->bytes > kMaxSpareBytes) return free_block(block);
    list_.push(block);
    spare_bytes += block->bytes;
    while ((list_.count > kMaxSpares || spare_bytes > kMaxSpareBytes) && drop_oldest()) continue;
  }

 private:
  bool drop_oldest() {
    Block* block = list_.take([](Block* b) { return !b->older; });
    if (block) spare_bytes -= block->bytes;
    free_block(block);
    return block != nullptr;
  }

  List list_;
};

thread_local List in_use;
thread_local Spares spares;

}  // namespace

void* allocate(double size) noexcept {
  if (!(size < kImpossible)) return nullptr;
  const size_t bytes = size > 0 ? size : 0;
  Block* block = spares.take(bytes);
  if (!block) {
    block = static_cast<Block*>(allocate_block(sizeof(Block) + bytes, alignof(Block)));
    if (!block) return nullptr;
    block->bytes = bytes;
  }
  in_use.push(block);
  return block + 1;
}

void release(void* memory) noexcept {
  spares.keep(in_use.take([&](Block* block) { return block + 1 == memory; }));
}

int64_t held() noexcept { return in_use.count; }

void unwind(int64_t count) noexcept {
  while (in_use.count > count) release(in_use.newest + 1);
}

}  // namespace dlhub::scratch
