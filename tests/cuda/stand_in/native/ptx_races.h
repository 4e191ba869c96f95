// Finds two threads of a launch that touch one byte, one of them writing, in no fixed order.
//
// The interpreter runs threads in one order of the many that a GPU may choose, so right values
// prove little. This check asks instead what PTX's memory model orders:
//
// - `bar.sync` orders a block's threads, and `bar.warp.sync` the lanes in its mask. A shuffle or a
//   vote orders no memory, and lanes are not in lockstep.
// - Atomics don't race with each other. `volatile` is no atomic here.
// - A fence and then an atomic write (or a release) is ordered before an atomic read of that
//   address and then a fence (or an acquire). Nothing else orders two blocks.
//
// Two writes race even if their values are equal, since that may be luck of a test's data. Each
// byte remembers only two reads and two atomics, so the check may miss a race where part of a warp
// synchronizes, or part of a grid. It never reports accesses that are ordered.
#pragma once

#include <algorithm>
#include <memory>
#include <unordered_map>

#include "ptx.h"

namespace ptx {

// One access. Time counts the launch's synchronizations, so it also tells the block.
struct Stamp {
  uint32_t time;  // 0 if there has been none
  uint32_t thread : 10, writes : 1, site : 21;
};

// Of the accesses that may be in no order with a later one, the last and the farthest from it.
struct Witnesses {
  Stamp last, farthest;
};

struct Cell {
  Stamp write;
  Witnesses reads, atomics;
};

// The cells of one state space. A page has one for each word, until something narrower touches it.
class Shadow {
 public:
  // An access is aligned to its size, so it lies in one page.
  std::pair<Cell*, Cell*> cells(uint64_t address, size_t size) {
    const uint64_t number = address / kPage;
    auto& [known, page] = recent_[number % recent_.size()];
    if (!page || known != number) known = number, page = &pages_[number];
    while (size >> page->shift == 0) page->halve();
    Cell* first = &page->cells[address % kPage >> page->shift];
    return {first, first + (size >> page->shift)};
  }

 private:
  static constexpr size_t kPage = 256;

  struct Page {
    int shift = 2;
    std::vector<Cell> cells = std::vector<Cell>(kPage >> shift);

    void halve() {
      cells.resize(kPage >> --shift);
      for (size_t i = cells.size(); i--;) cells[i] = cells[i / 2];
    }
  };

  std::unordered_map<uint64_t, Page> pages_;
  std::array<std::pair<uint64_t, Page*>, 1021> recent_{};
};

class RaceCheck {
 public:
  RaceCheck(const Kernel& kernel, const Launch& launch)
      : kernel_(kernel), launch_(launch), threads_(launch.threads_per_block()) {}

  // The first race that was found, or nothing.
  const std::string& verdict() const { return verdict_; }

  void start_block() {
    block_starts_.push_back(barrier_ = ++now_);
    if (!has_fenced_) return;
    for (Thread& thread : threads_) thread = {};
    acquired_by_block_.clear();
  }

  void synchronize_block() {
    barrier_ = ++now_;
    if (!has_fenced_) return;
    for (Thread& thread : threads_) acquired_by_block_.join(thread.acquired), thread.acquired = {};
  }

  // `first` is the warp's first thread, and `mask` has a bit for each lane that takes part.
  void synchronize_warp(size_t first, uint32_t mask) {
    std::array<uint32_t, kWarp> lanes{};
    Knowledge acquired;
    ++now_;
    for (int i = 0; i < kWarp; ++i) {
      if (!(mask >> i & 1)) continue;
      const Thread& thread = threads_[first + i];
      for (int j = 0; j < kWarp; ++j) lanes[j] = std::max(lanes[j], thread.lanes[j]);
      lanes[i] = now_;
      acquired.join(thread.acquired);
    }
    for (int i = 0; i < kWarp; ++i) {
      if (mask >> i & 1) threads_[first + i].lanes = lanes, threads_[first + i].acquired = acquired;
    }
  }

  void fence(size_t index) {
    acquire(index);
    threads_[index].released = all_known_to(index);
  }

  // The instruction at `site` touches shared or global memory.
  void access(size_t index, size_t site, uint64_t address, size_t size, bool writes) {
    if (!verdict_.empty()) return;
    const Instruction& in = kernel_.code[site];
    const bool is_atomic = in.is_atomic(), is_shared = address >= kShared;
    const Stamp stamp{now_, uint32_t(index), writes, uint32_t(site)};
    // Each block has shared memory of its own.
    const uint32_t born = is_shared ? block_starts_.back() : 1;
    auto is_unordered = [&](Stamp other) { return other.time >= born && !precedes(other, index); };
    auto require = [&](Stamp other) {
      if (is_unordered(other) && (writes || other.writes)) report(other, stamp, address);
    };
    const auto [first, end] = shadow_.cells(address, size);
    for (Cell* cell = first; cell != end; ++cell) {
      require(cell->write);
      if (writes) require(cell->reads.last), require(cell->reads.farthest);
      for (Stamp other : {cell->atomics.last, cell->atomics.farthest}) {
        if (other.time && !(is_atomic && are_in_scope(other, in))) require(other);
      }
      if (writes && !is_atomic) {
        *cell = {stamp};
        continue;
      }
      auto& [last, farthest] = is_atomic ? cell->atomics : cell->reads;
      const bool is_farther =
          !is_unordered(farthest) || distance(last, index) > distance(farthest, index);
      if (is_unordered(last) && is_farther) farthest = last;
      last = stamp;
    }
    if (is_atomic && !in.has(is_cta)) pass_knowledge(index, in, address, writes);
  }

 private:
  static constexpr uint32_t kWholeBlock = ~0u;

  // For a block's thread, or the whole block, the time before which its accesses are in the past.
  struct Knowledge : std::map<std::pair<size_t, uint32_t>, uint32_t> {
    void join(const Knowledge& other) {
      for (auto [whose, time] : other) (*this)[whose] = std::max((*this)[whose], time);
    }
    bool covers(size_t block, Stamp stamp) const {
      auto is_after = [&](uint32_t thread) {
        const auto found = find({block, thread});
        return found != end() && stamp.time < found->second;
      };
      return is_after(kWholeBlock) || is_after(stamp.thread);
    }
  };
  using Published = std::shared_ptr<const Knowledge>;

  struct Thread {
    std::array<uint32_t, kWarp> lanes{};  // the same, for each lane of its warp
    Knowledge acquired;
    Published released;                      // at its last fence
    std::map<uint64_t, Published> observed;  // by atomic reads since then
  };

  size_t block_of(Stamp stamp) const {
    return std::upper_bound(block_starts_.begin(), block_starts_.end(), stamp.time) -
           block_starts_.begin() - 1;
  }

  int distance(Stamp stamp, size_t index) const {
    return stamp.time < block_starts_.back() ? 2 : stamp.thread / kWarp != index / kWarp;
  }

  bool precedes(Stamp stamp, size_t index) const {
    const Thread& thread = threads_[index];
    if (stamp.time >= block_starts_.back()) {
      if (stamp.time < barrier_ || stamp.thread == index) return true;
      if (!distance(stamp, index) && stamp.time < thread.lanes[stamp.thread % kWarp]) return true;
    }
    return has_fenced_ && (thread.acquired.covers(block_of(stamp), stamp) ||
                           acquired_by_block_.covers(block_of(stamp), stamp));
  }

  // An atomic of a block's scope is a plain access to other blocks.
  bool are_in_scope(Stamp other, const Instruction& in) const {
    return other.time >= block_starts_.back() ||
           !(in.has(is_cta) || kernel_.code[other.site].has(is_cta));
  }

  Published all_known_to(size_t index) {
    const size_t block = block_starts_.size() - 1, first = index / kWarp * kWarp;
    Knowledge own;
    for (int i = 0; i < kWarp; ++i) {
      if (threads_[index].lanes[i] > barrier_) own[{block, first + i}] = threads_[index].lanes[i];
    }
    own[{block, kWholeBlock}] = barrier_, own[{block, index}] = ++now_;
    own.join(acquired_by_block_), own.join(threads_[index].acquired);
    return has_fenced_ = true, std::make_shared<Knowledge>(std::move(own));
  }

  void acquire(size_t index) {
    for (const auto& [_, seen] : threads_[index].observed) threads_[index].acquired.join(*seen);
    threads_[index].observed.clear();
  }

  // An atomic's address carries what its writers had released to those that read it.
  void pass_knowledge(size_t index, const Instruction& in, uint64_t address, bool writes) {
    Thread& thread = threads_[index];
    const auto found = published_.find(address);
    const Published before = found == published_.end() ? nullptr : found->second;
    if (before && in.operation != op_st && in.operation != op_red) {
      thread.observed[address] = before;
      if (in.has(is_acquire) || in.has(is_acq_rel)) acquire(index);
    }
    const bool releases = in.has(is_release) || in.has(is_acq_rel);
    const Published released = releases ? all_known_to(index) : thread.released;
    if (!writes || !released) return;
    Knowledge both = *released;
    if (before) both.join(*before);
    published_[address] = std::make_shared<Knowledge>(std::move(both));
  }

  void report(Stamp earlier, Stamp later, uint64_t address) {
    if (!verdict_.empty()) return;
    auto told = [&](Stamp stamp) {
      return "thread " + std::to_string(stamp.thread) + " of block " +
             std::to_string(block_of(stamp)) + " (" + kernel_.code[stamp.site].text + ")";
    };
    verdict_ = "a race at " + place(address) + ", between " + told(earlier) + " and " + told(later);
  }

  std::string place(uint64_t address) const {
    if (address >= kShared)
      return "byte " + std::to_string(address - kShared) + " of shared memory";
    const auto [parameter, offset] = launch_.parameter_before(kernel_, address);
    if (parameter < 0) return "a global address";
    return "byte " + std::to_string(offset) + " of parameter " + std::to_string(parameter);
  }

  const Kernel& kernel_;
  const Launch& launch_;
  std::vector<Thread> threads_;
  Shadow shadow_;
  std::vector<uint32_t> block_starts_;
  uint32_t now_ = 0, barrier_ = 0;
  bool has_fenced_ = false;
  Knowledge acquired_by_block_;
  std::unordered_map<uint64_t, Published> published_;
  std::string verdict_;
};

}  // namespace ptx
