// What happens before what: vector clocks, deferred work and race reports. Callers hold the lock.
#pragma once

#include <algorithm>

#include "state.h"

namespace sim {

// Orders whatever follows on `later` after everything that `earlier` has seen.
inline void join(Clock& later, const Clock& earlier) {
  for (int queue = 0; queue < kQueues; queue++) {
    later[queue] = std::max(later[queue], earlier[queue]);
  }
}

// Starts an operation and returns its time. The host launches it, so it follows what the host waited for.
inline int64_t tick(int queue) {
  join(clock_of(queue), state.host_clock);
  return ++clock_of(queue)[queue];
}

inline bool has_work_before(int queue, const Clock& clock) {
  const auto& deferred = state.queues[queue].deferred;
  return !deferred.empty() && deferred.front().time <= clock[queue];
}

// Runs the deferred work that happens before `clock`, a copy because that work can advance clocks.
inline void run_until(Clock clock) {
  for (int queue = 0; queue < kQueues; queue++) {
    auto& deferred = state.queues[queue].deferred;
    while (has_work_before(queue, clock)) {
      auto run = std::move(deferred.front().run);
      deferred.pop_front();  // first, since `run` may come back here
      run();
    }
  }
}

inline void host_wait(const Clock& clock) {
  run_until(clock);
  join(state.host_clock, clock);
}

inline void host_wait_for_device(int device) {
  for (int stream_id = 0; stream_id < kStreamsPerDevice; stream_id++) {
    host_wait(clock_of(queue_of(device, stream_id)));
  }
}

// Polling never makes progress, but a host that sees the work finished is ordered after it.
inline bool host_poll(const Clock& clock) {
  for (int queue = 0; queue < kQueues; queue++) {
    if (has_work_before(queue, clock)) {
      return false;
    }
  }
  join(state.host_clock, clock);
  return true;
}

// Notes that the latest operation on `queue` uses `block`, and reports conflicts it is not ordered after.
inline void note_access(Block& block, int queue, bool writes, const std::string& operation) {
  const Clock& clock = clock_of(queue);
  auto report = [&](int other_queue, const char* conflict) {
    state.races.push_back(c10::str(
        operation, " on stream ", queue, " is not ordered after a ", conflict, " on stream ", other_queue,
        " (", block.nbytes, " bytes)"));
  };
  if (block.written_at > clock[block.last_writer]) {
    report(block.last_writer, "write/allocation");
  }
  if (!writes) {
    block.read_at[queue] = clock[queue];
    return;
  }
  for (int reader = 0; reader < kQueues; reader++) {
    if (block.read_at[reader] > clock[reader]) {
      report(reader, "read");
    }
  }
  block.last_writer = queue;
  block.written_at = clock[queue];
  block.read_at = {};
}

}  // namespace sim
