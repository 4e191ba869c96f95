// The stand-in's memory. Vector clocks say of each byte whether a real GPU would have had to keep
// the order in which it was used.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>
#include <tuple>
#include <vector>

struct Clock : std::map<const void*, uint64_t> {
  void join(const Clock& other) {
    for (auto [stream, time] : other) (*this)[stream] = std::max((*this)[stream], time);
  }
  bool follows(const Clock& other) const {
    return std::all_of(other.begin(), other.end(), [&](auto entry) {
      auto mine = find(entry.first);
      return mine != end() && mine->second >= entry.second;
    });
  }
};

struct Uses {
  Clock writes, reads;
};

// The last uses of each run of bytes, by its first byte.
struct History : std::map<size_t, Uses> {
  iterator split(size_t at) {
    auto after = upper_bound(at);
    return emplace_hint(after, at, after == begin() ? Uses{} : std::prev(after)->second);
  }
};

enum Kind { kDevice, kPinned, kManaged };

// Fills new memory, so that nothing can count on zeros. A pool's reserve is mostly never touched,
// so whole tiles are copy-on-write mappings of one file. `pages` must start a mapping.
inline void poison(char* pages, size_t size) {
  constexpr size_t kTile = 4 << 20;
  constexpr char kUnwritten = '\xCD';
  static const int file = [&] {
    const int made = memfd_create("poison", MFD_CLOEXEC);
    if (write(made, std::vector(kTile, kUnwritten).data(), kTile) != kTile) std::abort();
    return made;
  }();
  for (; size >= kTile; pages += kTile, size -= kTile) {
    mmap(pages, kTile, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0);
  }
  std::memset(pages, kUnwritten, size);
}

struct Pool {
  int device;
  uint64_t release_threshold = 0, used_bytes = 0;
};

struct Allocation {
  char *address, *contents;  // they differ for device memory, whose address faults on the host
  size_t size;
  int device;
  Kind kind;
  bool is_freed = false;
  History history;
  Pool* pool = nullptr;  // if it is stream-ordered
  bool is_a_graphs = false;

  void free() {
    if (pool && !is_freed) pool->used_bytes -= size;
    is_freed = true;
    madvise(contents, size, MADV_DONTNEED);
  }
};

struct Access {
  Allocation* allocation;
  bool writes;
  size_t begin, end;
};

// What one operation has touched.
class Accesses {
 public:
  // One `site` in a kernel mostly goes on where it left off, which keeps the list short.
  char* reach(Allocation* allocation, const char* address, size_t size, bool writes,
              size_t site = 0) {
    const size_t begin = address - allocation->address, end = begin + size;
    if (end > allocation->size) throw std::runtime_error("an address out of bounds");
    if (site >= latest_.size()) latest_.resize(site + 1);
    Access& last = latest_[site];
    if (!joins(&last, {allocation, writes, begin, end})) {
      if (last.allocation) list_.push_back(last);
      last = {allocation, writes, begin, end};
    }
    return allocation->contents + begin;
  }

  std::vector<Access> merged() {
    list_.insert(list_.end(), latest_.begin(), latest_.end());
    std::sort(list_.begin(), list_.end(), [](const Access& a, const Access& b) {
      return std::tie(a.writes, a.allocation, a.begin) < std::tie(b.writes, b.allocation, b.begin);
    });
    std::vector<Access> found;
    for (const Access& access : list_) {
      const bool is_joined = !found.empty() && joins(&found.back(), access);
      if (access.allocation && !is_joined) found.push_back(access);
    }
    return found;
  }

 private:
  static bool joins(Access* last, const Access& next) {
    const bool touches = last->allocation == next.allocation && last->writes == next.writes &&
                         last->begin <= next.begin && next.begin <= last->end;
    if (touches) last->end = std::max(last->end, next.end);
    return touches;
  }

  std::vector<Access> list_, latest_;
};

class Memory {
 public:
  Allocation* find(const void* pointer) {
    char* address = static_cast<char*>(const_cast<void*>(pointer));
    auto entry = allocations_.lower_bound(address);
    const bool is_within =
        entry != allocations_.end() && address < entry->first + entry->second.size;
    return is_within ? &entry->second : nullptr;
  }

  // Where the bytes behind `pointer` really are. Pageable host memory is itself.
  char* reach(const void* pointer, size_t size, bool writes, Accesses& accesses) {
    char* address = static_cast<char*>(const_cast<void*>(pointer));
    Allocation* allocation = find(pointer);
    return allocation && size ? accesses.reach(allocation, address, size, writes) : address;
  }

  char* allocate(size_t size, int device, Kind kind) {
    auto map = [&](int access) {
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      return static_cast<char*>(mmap(nullptr, size + 1, access, flags, -1, 0));
    };
    char* contents = map(PROT_READ | PROT_WRITE);
    poison(contents, size);
    char* address = kind == kDevice ? map(PROT_NONE) : contents;
    allocations_[address] = {address, contents, std::max<size_t>(size, 1), device, kind};
    return address;
  }

 private:
  std::map<char*, Allocation, std::greater<>> allocations_;  // addresses are never used twice
};
