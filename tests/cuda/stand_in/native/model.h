// What the stand-in knows of a GPU. Work is carried out at once, unless it is behind a stall or a
// host function, but counts as unfinished until the host has seen it end.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "memory.h"

constexpr int kDevices = 2;
enum Status {
  kOk,
  kInvalidValue,
  kOutOfMemory,
  kNoContext = 201,
  kNoBinary = 209,
  kInvalidPtx = 218,
  kPtxTooNew = 222,
  kBadHandle = 400,
  kNotFound = 500,
  kNotReady = 600,
  kOutOfResources = 701,
  kLaunchFailed = 719,
  kNotSupported = 801,
  kCaptureViolated = 900,
  kCaptureImplicit = 906
};

using Lock = std::unique_lock<std::mutex>;
using Histories = std::map<Allocation*, History>;

struct Operation {
  std::string name;
  std::function<void(Accesses&)> run = [](Accesses&) {};
  std::function<void()> on_host;  // called after it, with the driver unlocked
  enum { kPlain, kHostFunction, kStall } kind = kPlain;
  std::function<void()> after_checks;
};

// An operation in its place on a stream.
struct Placed {
  Operation operation;
  const void* stream;
  Clock clock;

  bool precedes(const Clock& later) const {
    auto found = later.find(stream);
    return found != later.end() && found->second >= clock.at(stream);
  }
};

using Graph = std::vector<Placed>;

struct Stream {
  int device;
  bool is_blocking, is_legacy = false, is_destroyed = false;
  Clock clock;
  Graph* graph = nullptr;  // while it is being captured
  Clock before_capture;
};

struct Event {
  int device;
  Clock clock;
  Graph* graph = nullptr;
};

class Model {
 public:
  std::mutex mutex;
  Memory memory;
  std::set<Stream*> streams;
  Stream* legacy[kDevices];
  Clock finished;  // what the GPU has done
  Clock seen;      // what the host knows it has
  std::string log, violations, counts, failing;
  std::map<std::string, int> settings;

  Model() {
    for (int device = 0; device < kDevices; ++device) {
      legacy[device] = create_stream(device, true);
      legacy[device]->is_legacy = true;
    }
  }

  Status violate(const std::string& what, Status status = kOk) {
    violations += what + "\n";
    return status;
  }

  Stream* create_stream(int device, bool is_blocking) {
    return *streams.insert(new Stream{device, is_blocking}).first;
  }

  bool is_capturing(bool on_blocking_stream = false) const {
    return std::any_of(streams.begin(), streams.end(), [&](Stream* stream) {
      return stream->graph && (stream->is_blocking || !on_blocking_stream);
    });
  }

  // The legacy stream and the blocking streams of a device wait for each other.
  void advance(Stream& stream) {
    if (stream.is_legacy && is_capturing(true)) violate("the legacy stream was used in a capture");
    for (Stream* other : streams) {
      const bool is_tied = other->device == stream.device && other->is_blocking &&
                           stream.is_blocking && (other->is_legacy || stream.is_legacy);
      if (is_tied && !stream.graph && !other->graph) stream.clock.join(other->clock);
    }
    if (!stream.graph) stream.clock.join(seen);
  }

  // Reports the uses that `now` should follow and doesn't. One on a `stream` is then noted.
  void check(const std::string& name, const Access& access, History& history, const Clock& now,
             const void* stream = nullptr) {
    if (access.allocation->is_freed) violate(name + " uses freed memory");
    bool races_write = false, races_read = false;
    const auto first = history.split(access.begin), end = history.split(access.end);
    for (auto run = first; run != end; ++run) {
      Uses& uses = run->second;
      races_write |= !now.follows(uses.writes);
      races_read |= access.writes && !now.follows(uses.reads);
      if (stream) uses.reads[stream] = now.at(stream);
    }
    if (races_write) violate(name + " is not ordered after a write");
    if (races_read) violate(name + " is not ordered after a read");
    if (stream && access.writes) {
      first->second = {{{{stream, now.at(stream)}}}};
      history.erase(std::next(first), end);
    }
  }

  // `captured` is its place in the graph that is being replayed, if there is one.
  Status enqueue(Lock& lock, Stream& stream, const Operation& operation,
                 const Placed* captured = nullptr, std::shared_ptr<Histories> replay = {}) {
    advance(stream);
    ++stream.clock[&stream];
    if (stream.graph) return stream.graph->push_back({operation, &stream, stream.clock}), kOk;
    pending_.push_back({{operation, &stream, stream.clock}, captured, replay});
    const auto entry = std::prev(pending_.end());
    if (operation.kind == Operation::kPlain && is_next(entry)) return carry_out(lock, entry), kOk;
    if (!has_worker_) std::thread([this] { work(); }).detach();
    has_worker_ = true;
    // JAX waits through host functions, so behind one a stall ends sooner.
    const bool is_stall = operation.kind == Operation::kStall;
    if (is_stall) entry->due = Time::now() + std::chrono::seconds(30);
    if (operation.kind == Operation::kHostFunction) hurry(stream.clock, std::chrono::seconds(1));
    return changed_.notify_all(), kOk;
  }

  // With "lags" set, nothing ends until the test says so or the host waits.
  bool poll(const Clock& clock) {
    if (settings["lags"] ? !finished.follows(clock) : is_pending(clock)) return false;
    return finished.join(clock), seen.join(clock), true;
  }

  Status wait(Lock& lock, Clock clock) {
    hurry(clock, {});
    changed_.wait(lock, [&] { return !is_pending(clock); });
    return finished.join(clock), seen.join(clock), kOk;
  }

 private:
  using Time = std::chrono::steady_clock;

  struct Pending : Placed {
    const Placed* captured;
    std::shared_ptr<Histories> replay;
    Time::time_point due;
    bool is_running = false;
  };
  using Entry = std::list<Pending>::iterator;

  bool is_pending(const Clock& clock) const {
    return std::any_of(pending_.begin(), pending_.end(),
                       [&](auto& p) { return p.precedes(clock); });
  }

  bool is_next(Entry entry) {
    return std::none_of(pending_.begin(), entry, [&](auto& p) { return p.precedes(entry->clock); });
  }

  void hurry(const Clock& clock, Time::duration within) {
    for (Pending& entry : pending_) {
      if (entry.precedes(clock)) entry.due = std::min(entry.due, Time::now() + within);
    }
    changed_.notify_all();
  }

  void carry_out(Lock& lock, Entry entry) {
    const Operation& operation = entry->operation;
    Accesses accesses;
    entry->is_running = true;
    try {
      operation.run(accesses);
    } catch (const std::exception& fault) {
      violate(operation.name + " failed: " + fault.what());
    }
    for (const Access& access : accesses.merged()) {
      check(operation.name, access, access.allocation->history, entry->clock, entry->stream);
      if (const Placed* place = entry->captured) {
        History& history = (*entry->replay)[access.allocation];
        check(operation.name, access, history, place->clock, place->stream);
      }
    }
    if (operation.after_checks) operation.after_checks();
    // A host function tells the host that all before it has ended.
    if (operation.kind == Operation::kHostFunction) {
      seen.join(entry->clock);
      --seen[entry->stream];
    }
    if (operation.on_host) lock.unlock(), operation.on_host(), lock.lock();
    pending_.erase(entry);
    changed_.notify_all();
  }

  // The driver's own thread.
  void work() {
    for (Lock lock(mutex);;) {
      Entry entry = pending_.begin();
      auto is_ready = [&] {
        return !entry->is_running && entry->due <= Time::now() && is_next(entry);
      };
      while (entry != pending_.end() && !is_ready()) ++entry;
      if (entry != pending_.end()) {
        carry_out(lock, entry);
      } else {
        changed_.wait_for(lock, std::chrono::milliseconds(100));
      }
    }
  }

  std::list<Pending> pending_;
  std::condition_variable changed_;
  bool has_worker_ = false;
};
