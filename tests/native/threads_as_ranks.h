// Runs a job whose ranks are threads of this process.
#pragma once

#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "host/communicator.h"

namespace bucketline::testing {

struct Job {
  std::vector<int> hosts;  // for each rank, the lowest rank on its pretended host
  int lanes = 2;
  double timeout = 60;
  Lossless lossless = Lossless::kAlways;  // `auto` would not pack on loopback
  bool always_stripes = false;
};

// Rethrows the lowest rank's exception, once all ranks have ended.
inline void run_ranks(const Job& job, const std::function<void(Communicator&, int rank)>& body) {
  const size_t size = job.hosts.size();
  std::vector<Endpoint> endpoints(size);
  Roster roster{0, {}, {1, 2, 3}, job.lanes, true, {}, job.lossless, job.always_stripes};
  for (size_t rank = 0; rank < size; ++rank) {
    roster.members.push_back({text("host", job.hosts[rank]), job.hosts[rank],
                              endpoints[rank].listen_locally(), "127.0.0.1",
                              endpoints[rank].listen_on("127.0.0.1").value_or(0)});
  }
  std::vector<std::exception_ptr> errors(size);
  std::vector<std::thread> threads;
  for (; roster.rank < roster.size(); ++roster.rank) {
    threads.emplace_back([&, roster] {
      try {
        Communicator communicator(endpoints[roster.rank], roster, {.crowded = true}, {job.timeout},
                                  {});
        body(communicator, roster.rank);
        communicator.close(false, {});
      } catch (...) {
        errors[roster.rank] = std::current_exception();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace bucketline::testing
