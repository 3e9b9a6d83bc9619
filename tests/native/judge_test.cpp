// The verdicts and their delays, on a pretended clock. Rank 0 judges a job of five.
#include <doctest/doctest.h>

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "control/causes.h"
#include "control/judge.h"

namespace bucketline::testing {
namespace {

const Signature kCall{.collective = Collective::kAllReduce, .dtype = DType::kFloat32, .count = 8};
const LaneView kInCall{1, 0, kCall};
const LaneView kAbsent{};

class Court {
 public:
  // What a rank answers, if anything.
  using Answers = std::function<std::optional<LaneView>(int rank)>;

  explicit Court(std::vector<int> hosts = {})
      : judge(0, {"ant", "ant", "bee", "bee", "cat"}, 2, {}, {}, std::move(hosts)) {
    lanes[0].start(kCall);
  }

  // Until the verdict, or for `seconds`.
  void sit(double seconds, const Answers& answers) {
    for (const double end = time + seconds; time < end && !failure; time += kCheckInterval) {
      const Judge::Ruling ruling = judge.rule(kCheckInterval, lanes);
      failure = ruling.failure;
      if (ruling.warning) warnings.push_back(text(static_cast<int>(time), " ", *ruling.warning));
      for (const int rank : ruling.ask) {
        if (const auto view = answers(rank))
          judge.hear(rank, {Report::Reason::kAnswer, {*view, {}}});
      }
    }
  }

  // As a wait with a timeout of its own does, when that has passed.
  void give_up_waiting(const Answers& answers) {
    const double deadline = judge.inquire();
    while (!judge.has_answers_or_is_past(deadline)) sit(kCheckInterval, answers);
    failure = judge.explain_delay(0);
  }

  void expect(FailureKind kind, const std::vector<int>& ranks, const std::string& words) const {
    const Failure found = failure.value_or(Failure{});
    REQUIRE_MESSAGE((found.kind == kind && found.ranks == ranks &&
                     found.message.find(words) != std::string::npos),
                    text("wanted '", words, "', got '", found.message, "'"));
  }

  Judge judge;
  std::vector<LaneStatus> lanes{2};
  double time = 0;
  std::optional<Failure> failure;
  std::vector<std::string> warnings;
};

Court::Answers all_but(int odd, const std::optional<LaneView>& view) {
  return [=](int rank) { return rank == odd ? view : kInCall; };
}

TEST_CASE("a death is named within a second") {
  Court court;
  court.judge.lose(3);
  court.sit(1, all_but(3, std::nullopt));
  court.expect(FailureKind::kPeer, {3}, "rank 3 (on bee) died");

  // A rank that left because of the death is not to blame.
  Court later;
  later.judge.lose(3);
  later.judge.hear(1, {Report::Reason::kGoodbye, {kAbsent, {}}});
  later.sit(1, all_but(3, std::nullopt));
  later.expect(FailureKind::kPeer, {3}, "died");
}

TEST_CASE("a rank that finished fails nobody") {
  Court court;
  court.judge.hear(4, {Report::Reason::kGoodbye, {{2, 0, {}}, {}}});
  court.sit(30, all_but(4, std::nullopt));
  REQUIRE(!court.failure);
  court.lanes[0].finish();
  court.lanes[0].start(kCall);
  court.sit(1, all_but(4, std::nullopt));
  court.expect(FailureKind::kPeer, {4}, "closed the communicator without making all_reduce");
}

TEST_CASE("a rank that is lost after doing its part fails no call that still moves") {
  Court court;
  court.judge.lose(4);
  for (int moves = 0; moves < 100; ++moves) {
    court.sit(0.3, all_but(4, std::nullopt));
    court.lanes[0].moved();
  }
  REQUIRE(!court.failure);
}

TEST_CASE("a mismatch is named within a second") {
  LaneView odd = kInCall;
  odd.call.count = 0;
  Court court;
  court.sit(1, all_but(2, odd));
  court.expect(FailureKind::kMismatch, {2}, "rank 2 has count=0; ranks 0, 1, 3, 4 have count=8");

  Court without_one;
  without_one.sit(1, [&](int rank) { return rank == 1 ? kAbsent : odd; });
  without_one.expect(FailureKind::kMismatch, {0},
                     "rank 0 has count=8; ranks 2, 3, 4 have count=0; rank 1 had not");
}

TEST_CASE("a stall warns after a minute and fails at the timeout") {
  for (const bool answers : {true, false}) {
    Court court;
    court.sit(601, all_but(2, answers ? std::optional(kAbsent) : std::nullopt));
    court.expect(FailureKind::kTimeout, {2}, answers ? "has not made the call" : "does not answer");
    REQUIRE((court.time > 600 && court.warnings.size() == (answers ? 1 : 2)));
    const std::string& warning = court.warnings.back();
    REQUIRE_MESSAGE(warning.starts_with("60 rank 0 has waited 60 s"), warning);
    REQUIRE(warning.find("rank 2 (on bee)") != std::string::npos);
  }
  Court alone;
  alone.sit(601, [](int) { return std::nullopt; });
  alone.expect(FailureKind::kTimeout, {0}, "cut off");

  Court blocked;
  blocked.lanes[0].wait_on(4);
  blocked.sit(603, all_but(0, kInCall));
  blocked.expect(FailureKind::kTimeout, {4}, "no data moves between rank 4 (on cat) and rank 0");
}

TEST_CASE("a rank that pauses for a second as the timeout ends is not blamed") {
  for (const bool culprit_answers : {true, false}) {
    const Court::Answers usual =
        all_but(2, culprit_answers ? std::optional(kAbsent) : std::nullopt);
    Court court;
    court.sit(599.2, usual);
    court.sit(1, [&](int rank) { return rank == 4 ? std::nullopt : usual(rank); });
    court.judge.hear(4, {Report::Reason::kAnswer, {kInCall, {}}});
    court.sit(1, usual);
    court.expect(FailureKind::kTimeout, {2}, "timed out after 600 s");
  }
}

TEST_CASE("ranks that pause in turn do not take the blame from one that is absent") {
  const Court::Answers usual = all_but(2, kAbsent);
  Court court;
  court.sit(599, usual);
  for (int turn = 0; turn < 12; ++turn) {
    court.judge.hear(3 + turn % 2, {Report::Reason::kAnswer, {kInCall, {}}});
    court.sit(0.5, [&](int rank) { return rank >= 3 ? std::nullopt : usual(rank); });
  }
  court.expect(FailureKind::kTimeout, {2}, "has not made the call");
}

TEST_CASE("a rank that was late in another group may pause in this one") {
  Court court;
  court.judge.hear_relayed({FailureKind::kTimeout, "rank 4 has not made the call", {4}});
  court.sit(1, all_but(4, std::nullopt));
  court.judge.hear(4, {Report::Reason::kAnswer, {kInCall, {}}});
  court.sit(5, all_but(4, kInCall));
  REQUIRE(!court.failure);
}

TEST_CASE("a timeout that ends during a pause waits for the ranks' answers") {
  Court court;
  court.judge.set_timeout(0.2);
  court.sit(kCheckInterval, all_but(2, kAbsent));
  const Judge::Ruling on_waking = court.judge.rule(1, court.lanes);
  REQUIRE((!on_waking.failure && on_waking.ask.size() == 4));
}

TEST_CASE("a silent rank is named within 15 s each time, and may come back") {
  Court court;
  for (const size_t outages : {1, 2}) {
    court.sit(15, all_but(4, std::nullopt));
    REQUIRE(court.warnings.size() == outages);
    REQUIRE(court.warnings.back().find("rank 4 (on cat) does not answer") != std::string::npos);
    court.sit(30, all_but(4, std::nullopt));
    court.judge.hear(4, {Report::Reason::kAnswer, {kInCall, {}}});
    court.lanes[0].moved();
    REQUIRE((!court.failure && court.warnings.size() == outages));
  }
}

TEST_CASE("a wait that gives up names every late rank and says where it is") {
  const LaneView between_calls{2, 0, {}};
  const LaneView in_second_call{3, 0, kCall};
  const std::vector<std::optional<LaneView>> views = {
      {}, between_calls, kInCall, in_second_call, std::nullopt};
  for (const bool has_begun : {true, false}) {
    Court court;
    court.lanes[0].finish();
    if (has_begun) court.lanes[0].start(kCall);
    court.give_up_waiting([&](int rank) { return views[rank]; });
    court.expect(FailureKind::kTimeout, {1, 2, 4},
                 "rank 1 (on ant) has not made the call; rank 2 (on bee) is still in an earlier "
                 "call; no answer comes from rank 4 (on cat)");
  }
  Court busy;
  busy.give_up_waiting(all_but(0, kInCall));
  busy.expect(FailureKind::kTimeout, {}, "all ranks are at work");
}

TEST_CASE("a wait that gives up does not take its own suspension for the others' silence") {
  Court court;
  const double deadline = court.judge.inquire();
  REQUIRE(court.judge.rule(kCheckInterval, court.lanes).ask.size() == 4);
  court.judge.rule(1e6, court.lanes);
  REQUIRE(!court.judge.has_answers_or_is_past(deadline));
}

std::optional<LaneView> only_rank_1(int rank) {
  return rank == 1 ? std::optional(kInCall) : std::nullopt;
}

TEST_CASE("a host that is cut off blames its own ranks") {
  Court stalled;
  stalled.sit(601, only_rank_1);
  stalled.expect(FailureKind::kTimeout, {0, 1}, "ranks 0, 1 (on ant) hear from no other rank");

  Court given_up;
  given_up.sit(5, only_rank_1);
  given_up.judge.lose(2, true);
  given_up.sit(1, only_rank_1);
  given_up.expect(FailureKind::kPeer, {0, 1}, "cut off");

  Court broken;
  broken.judge.suspect(2, "lost its connection");
  broken.sit(1, only_rank_1);
  broken.expect(FailureKind::kPeer, {0, 1}, "cut off");

  Court told;
  told.judge.hear_relayed({FailureKind::kTimeout, "rank 4 does not answer", {4}});
  told.sit(1.5, only_rank_1);
  told.expect(FailureKind::kTimeout, {0, 1}, "cut off");

  Court impatient;
  impatient.give_up_waiting(only_rank_1);
  impatient.expect(FailureKind::kTimeout, {0, 1}, "cut off");
}

TEST_CASE("a host that is not cut off blames the silent ranks") {
  Court healthy;
  healthy.sit(601, [](int rank) { return rank == 4 ? kInCall : only_rank_1(rank); });
  healthy.expect(FailureKind::kTimeout, {2, 3}, "do not answer");

  Court stopped;
  for (const int rank : {2, 3, 4}) stopped.judge.note_acknowledged(rank);
  stopped.sit(601, only_rank_1);
  stopped.expect(FailureKind::kTimeout, {2, 3, 4}, "do not answer");

  // Of two hosts, only a link that is down tells which one is cut off.
  for (const bool is_down : {false, true}) {
    Court court({0, 0, 2, 2, 2});
    court.judge.note_own_link(is_down);
    court.sit(601, only_rank_1);
    court.expect(FailureKind::kTimeout, is_down ? std::vector{0, 1} : std::vector{2, 3, 4},
                 is_down ? "the link is down" : "it may be ranks 0, 1 (on ant) that are cut off");
  }
}

TEST_CASE("a rank that died earlier is not named again") {
  Court told;
  told.lanes[0].finish();
  told.judge.lose(2);
  told.judge.hear_relayed({FailureKind::kPeer, "ranks 2, 7 died", {2, 7}});
  told.sit(1, all_but(2, std::nullopt));
  told.expect(FailureKind::kPeer, {2}, "rank 2 (on bee) died");

  Court bystander;
  bystander.sit(1, all_but(3, std::nullopt));
  bystander.lanes[0].finish();
  bystander.judge.lose(3);
  bystander.judge.suspect(1, "closed its connection");
  bystander.sit(1, all_but(3, std::nullopt));
  bystander.expect(FailureKind::kPeer, {1}, "closed its connection");
}

TEST_CASE("a departure is traced to its cause unless the job has carried on") {
  const Failure death{FailureKind::kPeer, "rank 7 died", {7}};
  Causes causes;
  causes.hear(2, {5, death}, 100);
  const auto blamed = [&](const std::vector<int>& ranks, double time, uint64_t calls) {
    return causes.trace_back({FailureKind::kPeer, "left", ranks}, time, [=](int) { return calls; })
        .ranks;
  };
  REQUIRE(blamed({2}, 101, 5) == std::vector{7});
  REQUIRE(blamed({2}, 101, 6) == std::vector{2});
  REQUIRE(blamed({2}, 200, 5) == std::vector{2});
  REQUIRE(blamed({1}, 101, 5) == std::vector{1});
  causes.note_raised(death);
  REQUIRE(blamed({2}, 101, 5) == std::vector{2});
}

TEST_CASE("movement anywhere and a suspended job are no timeout") {
  Court court;
  court.sit(2000, [&](int rank) {
    return LaneView{1, rank == 3 ? static_cast<uint64_t>(court.time / 50) : 0, kCall};
  });
  REQUIRE((!court.failure && court.warnings.empty()));
  REQUIRE(!court.judge.rule(1e6, court.lanes).failure);
}

TEST_CASE("a symptom yields to its cause") {
  Court court;
  court.judge.suspect(1, "closed its connection");
  court.sit(1, all_but(0, kInCall));
  court.expect(FailureKind::kPeer, {1}, "rank 1 (on ant) closed its connection");

  Court caused;
  caused.judge.suspect(1, "closed its connection");
  caused.judge.lose(4);
  caused.sit(1, all_but(4, std::nullopt));
  caused.expect(FailureKind::kPeer, {4}, "died");
}

}  // namespace
}  // namespace bucketline::testing
