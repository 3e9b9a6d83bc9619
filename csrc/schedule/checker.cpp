#include "schedule/checker.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "base/error.h"
#include "schedule/catalogue.h"
#include "schedule/halves.h"
#include "schedule/ordering.h"

namespace bucketline {
namespace {

template <typename... Parts>
void require(bool condition, const Parts&... fault) {
  if (!condition) throw Error(text(fault...));
}

// Expression trees, each stored once, so that equal numbers mean equal bits. The first ones are
// the ranks' inputs.
class Expressions {
 public:
  static constexpr int kUndefined = -1;

  explicit Expressions(int ranks) {
    for (int rank = 0; rank < ranks; ++rank) inputs_.push_back({rank});
  }

  int combine(const std::vector<int>& operands) {
    if (operands.size() == 1) return operands.front();
    const auto [entry, is_new] = numbers_.try_emplace(operands, static_cast<int>(inputs_.size()));
    if (is_new) {
      std::vector<int> all;
      for (const int operand : operands) {
        all.insert(all.end(), inputs_[operand].begin(), inputs_[operand].end());
      }
      std::ranges::sort(all);
      inputs_.push_back(all);
    }
    return entry->second;
  }

  const std::vector<int>& inputs(int expression) const { return inputs_[expression]; }

 private:
  std::map<std::vector<int>, int> numbers_;
  std::vector<std::vector<int>> inputs_;
};

class SymbolicRun {
 public:
  SymbolicRun(Collective collective, int root, std::span<const Schedule> schedules,
              Expressions& expressions)
      : collective_(collective),
        root_(root),
        size_(static_cast<int>(schedules.size())),
        chunks_(schedules.front().chunks),
        expressions_(expressions),
        cells_(schedules.size(), std::vector<Cell>(chunks_)) {
    std::map<int, std::vector<std::pair<int, const Step*>>> rounds;
    for (int rank = 0; rank < size_; ++rank) {
      const Schedule& schedule = schedules[rank];
      require(schedule.chunks == chunks_ && (chunks_ == size_ || !is_sharded(collective)), "rank ",
              rank, " cuts the vector into ", schedule.chunks, " chunks");
      require(std::ranges::is_sorted(schedule.steps, {}, &Step::round), "rank ", rank,
              " has its rounds out of order");
      for (Cell& cell : cells_[rank]) cell.output = is_sharded(collective) ? kUndefined : rank;
      for (const Step& step : schedule.steps) {
        require(schedule.pipelined || step.store != Buffer::kPartial, "rank ", rank,
                " keeps a partial sum of an unbounded tile");
        rounds[step.round].emplace_back(rank, &step);
      }
    }
    for (const auto& [round, steps] : rounds) {
      for (const auto& [rank, step] : steps) run(rank, *step);
    }
    for (const auto& [ends, messages] : channels_) {
      require(messages.empty(), "deadlock: rank ", ends.second, " never takes what rank ",
              ends.first, " sends");
    }
  }

  // Returns the expressions that the chunks end as.
  std::set<int> check_results() const {
    std::set<int> of_all_chunks;
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      std::vector<int> wanted(reduces(collective_) ? size_ : 1);
      const bool is_the_roots =
          collective_ == Collective::kBroadcast || collective_ == Collective::kScatter;
      const int origin = is_the_roots ? root_ : chunk;
      std::iota(wanted.begin(), wanted.end(), reduces(collective_) ? 0 : origin);
      std::set<int> results;
      for (int rank = 0; rank < size_; ++rank) {
        if (!gets_result(rank, chunk)) continue;
        const int result = cells_[rank][chunk].output;
        require(result != kUndefined && expressions_.inputs(result) == wanted, "rank ", rank,
                " ends with the wrong inputs in chunk ", chunk);
        results.insert(result);
      }
      require(results.size() == 1, "the ranks add chunk ", chunk, " in different orders");
      of_all_chunks.merge(results);
    }
    return of_all_chunks;
  }

 private:
  static constexpr int kUndefined = Expressions::kUndefined;
  struct Cell {
    int output = kUndefined;
    int partial = kUndefined;
    bool written = false;
  };
  struct Message {
    int round;
    int chunk;
    Stage stage;
    int value;
  };

  bool gets_result(int rank, int chunk) const {
    if (collective_ == Collective::kReduce || collective_ == Collective::kGather) {
      return rank == root_;
    }
    const bool scatters =
        collective_ == Collective::kReduceScatter || collective_ == Collective::kScatter;
    return !scatters || rank == chunk;
  }

  bool has_input(int rank, int chunk) const {
    if (collective_ == Collective::kScatter) return rank == root_;
    const bool gathers =
        collective_ == Collective::kAllGather || collective_ == Collective::kGather;
    return !gathers || rank == chunk;
  }

  int read(int rank, const Step& step, const Operand& operand) {
    const Cell& cell = cells_[rank][step.chunk];
    if (operand.buffer == Buffer::kPartial) return cell.partial;
    if (operand.buffer == Buffer::kOutput) return cell.output;
    if (operand.buffer == Buffer::kInput) {
      // The input may be the output's memory, in any collective.
      return has_input(rank, step.chunk) && !cell.written ? rank : kUndefined;
    }
    std::deque<Message>& channel = channels_[{operand.peer, rank}];
    require(!channel.empty() && channel.front().round == step.round, "deadlock: in round ",
            step.round, " rank ", rank, " waits for rank ", operand.peer, ", which does not send");
    const Message message = channel.front();
    channel.pop_front();
    // An all-to-all's chunk is numbered by its receiver in the input, and its sender in the output.
    const int wanted = collective_ == Collective::kAllToAll ? rank : step.chunk;
    require(message.chunk == wanted, "rank ", rank, " takes chunk ", message.chunk, " for chunk ",
            wanted);
    require(message.stage == step.stage, "rank ", rank, " takes a message of another stage");
    return message.value;
  }

  void run(int rank, const Step& step) {
    std::set<int> sources;
    for (const Operand& operand : step.operands) sources.insert(operand.peer);
    const std::set<int> destinations(step.destinations.begin(), step.destinations.end());
    require(step.chunk >= 0 && step.chunk < chunks_ && !sources.empty() &&
                sources.size() == step.operands.size() && !sources.contains(rank) &&
                destinations.size() == step.destinations.size() && !destinations.contains(rank),
            "rank ", rank, " has a malformed step in round ", step.round);
    std::vector<int> values;
    for (const Operand& operand : step.operands) {
      values.push_back(read(rank, step, operand));
      require(values.back() != kUndefined, "rank ", rank, " reads what is not there in round ",
              step.round);
      require(step.operands.size() == 1 ||
                  std::ssize(expressions_.inputs(values.back())) == operand.terms,
              "rank ", rank, " miscounts the terms of an operand in round ", step.round);
    }
    const int result = expressions_.combine(values);
    Cell& cell = cells_[rank][step.chunk];
    if (step.store == Buffer::kPartial) {
      cell.partial = result;
    } else if (step.store != Buffer::kNone) {
      const bool is_source = collective_ == Collective::kBroadcast && rank == root_;
      require(step.store == Buffer::kOutput && gets_result(rank, step.chunk) && !is_source, "rank ",
              rank, " overwrites chunk ", step.chunk, ", which must stay as it is");
      cell = {.output = result, .partial = cell.partial, .written = true};
    }
    for (const int peer : step.destinations) {
      channels_[{rank, peer}].push_back(
          {.round = step.round + 1, .chunk = step.chunk, .stage = step.stage, .value = result});
    }
  }

  Collective collective_;
  int root_;
  int size_;
  int chunks_;
  Expressions& expressions_;
  std::vector<std::vector<Cell>> cells_;
  std::map<std::pair<int, int>, std::deque<Message>> channels_;
};

// The host's way of running, with the smallest channels that it allows, over enough tiles for all
// stages to be at work on three.
void check_bounded_channels(std::span<const Schedule> schedules) {
  constexpr size_t kBlocks = 5;
  const size_t size = schedules.size();
  const size_t capacity = schedules.front().pipelined ? Ordering::kChunksPerChannel : 1;
  const std::vector<Ordering> orderings(schedules.begin(), schedules.end());
  std::vector<std::vector<size_t>> queued(size, std::vector<size_t>(size));
  std::vector<std::vector<size_t>> done;
  for (const Schedule& schedule : schedules) done.emplace_back(schedule.steps.size());

  const auto advance = [&](size_t rank, size_t index) {
    const Step& step = schedules[rank].steps[index];
    const auto arrived = [&](const Operand& in) {
      return in.is_local() || queued[in.peer][rank] > 0;
    };
    const auto has_room = [&](int peer) { return queued[rank][peer] < capacity; };
    if (done[rank][index] >= orderings[rank].limit(index, done[rank], kBlocks, 1) ||
        !std::ranges::all_of(step.operands, arrived) ||
        !std::ranges::all_of(step.destinations, has_room)) {
      return false;
    }
    for (const Operand& operand : step.operands) {
      if (!operand.is_local()) --queued[operand.peer][rank];
    }
    for (const int peer : step.destinations) ++queued[rank][peer];
    ++done[rank][index];
    return true;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t rank = 0; rank < size; ++rank) {
      for (size_t index = 0; index < done[rank].size(); ++index) moved |= advance(rank, index);
    }
  }
  for (size_t rank = 0; rank < size; ++rank) {
    require(std::ranges::all_of(done[rank], [](size_t blocks) { return blocks == kBlocks; }),
            "deadlock: rank ", rank, " waits for room in a channel that never drains");
  }
}

}  // namespace

std::optional<std::string> find_fault(Collective collective, int root,
                                      std::span<const Schedule> schedules) {
  try {
    Expressions expressions(static_cast<int>(schedules.size()));
    SymbolicRun(collective, root, schedules, expressions).check_results();
    check_bounded_channels(schedules);
  } catch (const Error& fault) {
    return fault.what();
  }
  return std::nullopt;
}

std::optional<std::string> find_fault_in_halves(std::span<const Schedule> all_reduce) try {
  constexpr int kRoundsBetween = 1 << 20;
  const auto size = static_cast<int>(all_reduce.size());
  std::vector<Schedule> first;
  std::vector<Schedule> second;
  std::vector<Schedule> joined;
  for (const Schedule& whole : all_reduce) {
    joined.push_back(first.emplace_back(half_of(whole, Half::kReduceScatter, size)));
    for (Step step : second.emplace_back(half_of(whole, Half::kAllGather, size)).steps) {
      step.round += kRoundsBetween;
      joined.back().steps.push_back(step);
    }
  }
  Expressions expressions(size);
  require(SymbolicRun(Collective::kAllReduce, 0, joined, expressions).check_results() ==
              SymbolicRun(Collective::kAllReduce, 0, all_reduce, expressions).check_results(),
          "the halves add in another order than the whole");
  check_bounded_channels(first);
  check_bounded_channels(second);
  return std::nullopt;
} catch (const Error& fault) {
  return fault.what();
}

bool adds_in_one_order(Algorithm algorithm, const Topology& topology) {
  Expressions expressions(topology.size());
  std::set<int> sums;
  for (const Form& form : forms()) {
    if (form.algorithm != algorithm) continue;
    const auto schedules = make_schedules(form, Collective::kAllReduce, 0, topology);
    sums.merge(SymbolicRun(Collective::kAllReduce, 0, schedules, expressions).check_results());
  }
  return sums.size() == 1;
}

}  // namespace bucketline
