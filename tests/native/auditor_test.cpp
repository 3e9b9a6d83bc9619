// Auditors that talk to each other through a made-up network and clock.
#include "control/auditor.h"

#include <doctest/doctest.h>

namespace bucketline::testing {
namespace {

constexpr Signature kSum{.collective = Collective::kAllReduce, .on_gpu = 1, .count = 8};

struct Job {
  explicit Job(int size) {
    for (int rank = 0; rank < size; ++rank) ranks.emplace_back(rank, size, Labels());
  }

  void call(int times, int odd_rank = -1, Signature odd = {}) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      for (int i = 0; i < times; ++i) ranks[rank].record(0, rank == odd_rank ? odd : kSum);
    }
  }

  Failure run(double seconds) {
    for (const double end = time + seconds; time < end; time += 0.01) {
      for (Auditor& auditor : ranks) {
        const Auditor::Ruling ruling = auditor.rule(time);
        if (ruling.failure) return *ruling.failure;
        questions += ruling.questions.size();
        for (const auto& [peer, question] : ruling.questions) {
          auditor.hear(peer, ranks[peer].answer(question));
        }
      }
    }
    return {};
  }

  std::vector<Auditor> ranks;
  double time = 1;
  size_t questions = 0;
};

TEST_CASE("the audit's traffic does not grow with the calls") {
  Job job(4);
  for (int step = 0; step < 25; ++step) {
    job.call(1000);
    REQUIRE(job.run(0.1).message.empty());
  }
  REQUIRE(job.questions == 3 * 4);
  job.run(2);
  job.questions = 0;
  job.run(10);
  REQUIRE(job.questions == 0);
}

TEST_CASE("the audit finds the first call that differs") {
  Signature on_host = kSum;
  on_host.on_gpu = 0;
  for (const int before : {0, 1, 2, 700, 20000}) {
    for (const int after : {0, 1, 3000}) {
      Job job(4);
      job.call(1 + before);
      job.call(1, 2, on_host);
      job.call(after);
      const Failure failure = job.run(2);
      REQUIRE(failure.ranks == std::vector{2});
      REQUIRE(failure.message == text("the ranks disagree on call ", before + 2,
                                      " of GPU lane 0 (all_reduce): rank 2 has device=cpu; "
                                      "ranks 0, 1, 3 have device=cuda"));
    }
  }
}

TEST_CASE("the audit finds a difference that it no longer remembers") {
  Job job(2);
  job.call(1, 1, {.on_gpu = 1});
  job.call(20000);
  REQUIRE(job.run(2).message == "ranks 0, 1 disagree on an earlier call of GPU lane 0");
}

TEST_CASE("an audit is settled only when every rank has made the calls") {
  Job job(3);
  job.call(5);
  for (const int rank : {0, 1}) job.ranks[rank].record(0, kSum);
  job.ranks[0].ask_all();
  job.run(1);
  REQUIRE(!job.ranks[0].is_settled());
  job.ranks[2].record(0, kSum);
  job.run(1);
  REQUIRE(job.ranks[0].is_settled());
}

TEST_CASE("a late rank is compared with one that has left") {
  Job job(2);
  job.call(3);
  job.ranks[0].record(0, kSum);
  for (const Audit& audit : job.ranks[0].last_words()) job.ranks[1].hear(0, audit);
  job.ranks[1].lose(0);
  REQUIRE(!job.ranks[1].rule(1).failure);
  job.ranks[1].record(0, {.collective = Collective::kAllReduce, .on_gpu = 1, .count = 9});
  REQUIRE(job.ranks[1].rule(2).failure.value_or(Failure{}).kind == FailureKind::kMismatch);
}

}  // namespace
}  // namespace bucketline::testing
