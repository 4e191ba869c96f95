// The memory that generated code keeps its intermediate values in. Each thread has its own.
#pragma once

#include <cstdint>

namespace dlhub::scratch {

// Uninitialised memory on 64 bytes, or null if there is none. A double can't overflow.
void* allocate(double bytes) noexcept;
void release(void* memory) noexcept;

// How many blocks this thread holds.
int64_t held() noexcept;
// Releases the newest blocks until `count` are left, for code that has returned early.
void unwind(int64_t count) noexcept;

struct Block;

// Blocks, newest first.
struct List {
  void push(Block* block);
  template <class Test>
  Block* take(Test is_wanted);

  Block* newest = nullptr;
  int64_t count = 0;
};

// The blocks that a model keeps from one call to the next, however large they are.
class Reserve {
 public:
  ~Reserve();

  // Runs one call, whose memory comes from here. What the last two have not used is then freed.
  template <class Call>
  int serve(Call call) {
    Reserve* outer = begin();
    const int status = call();
    end(outer);
    return status;
  }

  List blocks;

 private:
  Reserve* begin();
  void end(Reserve* outer);
};

}  // namespace dlhub::scratch
