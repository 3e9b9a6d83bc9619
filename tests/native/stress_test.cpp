// Seeded random jobs on the real engine. It also runs under the sanitizers.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <future>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "call/codec_format.h"
#include "threads_as_ranks.h"
#include "transport/shm/shm_channel.h"

namespace bucketline::testing {
namespace {

size_t below(std::mt19937& random, size_t limit) {
  return random() % limit;
}

float input_of(int rank, size_t index) {
  return static_cast<float>((index * 7 + static_cast<size_t>(rank) * 13) % 31);
}

// A vector cut into spans of random length and stride, each an allocation of its own, so that a
// sanitizer sees any access beside them.
class Scattered {
 public:
  Scattered(size_t count, std::mt19937& random, SpanList& list) {
    while (elements_.size() < count) {
      const size_t left = count - elements_.size();
      const size_t length = below(random, 3) == 0 ? left : 1 + below(random, left);
      const size_t stride = below(random, 4) == 0 ? 2 : 1;
      float* data = parts_.emplace_back((length - 1) * stride + 1).data();
      for (size_t i = 0; i < length; ++i) elements_.push_back(data + i * stride);
      const auto size = static_cast<int64_t>(length);
      const auto step = static_cast<int64_t>(stride);
      list.append(Span::strided(data, sizeof(float), {&size, 1}, {&step, 1}));
    }
  }

  size_t size() const { return elements_.size(); }
  float& operator[](size_t index) const { return *elements_[index]; }

 private:
  std::vector<std::vector<float>> parts_;
  std::vector<float*> elements_;
};

// What `sender` has for `receiver` in a personalized collective. All-to-alls are uneven.
size_t share_between(const Request& request, int sender, int receiver, size_t share) {
  if (request.collective == Collective::kGather) return receiver == request.root ? share : 0;
  if (request.collective == Collective::kScatter) return sender == request.root ? share : 0;
  return share * ((sender + 2 * receiver + share) % 4) / 3;
}

// One random collective. `shared` draws what the ranks must agree on, `own` everything else.
class Trial {
 public:
  Trial(int rank, int size, int lane, std::mt19937& shared, std::mt19937& own)
      : rank_(rank), size_(size), share_(below(shared, size_t{1} << below(shared, 17))) {
    Call& call = operation->call;
    Request& request = call.request;
    call.dtype = DType::kFloat32;
    request = {kWithData[below(shared, kWithData.size())],
               ReduceOp::kSum,
               static_cast<Algorithm>(below(shared, static_cast<size_t>(Algorithm::kNccl))),
               Compression::kNone,
               0,
               lane};
    if (is_rooted(request.collective)) request.root = static_cast<int>(below(shared, size));
    if (is_personalized(request.collective)) {
      lay_out_shares(own);
      return;
    }
    if (request.collective == Collective::kAllReduce && below(shared, 2) == 0) {
      request.algorithm = Algorithm::kAuto;
      request.compression =
          static_cast<Compression>(1 + below(shared, kCompressionNames.size() - 1));
    }
    const bool sharded = is_sharded(request.collective);
    const size_t whole = share_ * size + (sharded ? 0 : below(shared, size));
    const bool gathers = request.collective == Collective::kAllGather;
    std::mt19937& cuts = has_scales(request.compression) ? shared : own;
    output_ = std::make_unique<Scattered>(sharded && !gathers ? share_ : whole, cuts, call.output);
    if (sharded) shards_ = std::make_unique<Scattered>(gathers ? share_ : whole, own, call.shards);
    const Scattered& input = sharded ? *shards_ : *output_;
    for (size_t i = 0; i < input.size(); ++i) input[i] = input_of(rank, i);
  }

  void verify() const {
    const Request& request = operation->call.request;
    // Each input is rounded, and so is their sum. No input is above 30.
    const double tolerance = 2.1 * 30 * size_ * format_of(request.compression).rounding;
    for (size_t i = 0; i < output_->size(); ++i) {
      if (std::abs((*output_)[i] - expected(request, i)) <= tolerance) continue;
      FAIL(text(name(request.collective), " by ", name(request.algorithm), " on ", size_,
                " ranks is wrong at ", i, " of ", output_->size()));
    }
  }

  std::shared_ptr<Operation> operation = std::make_shared<Operation>();

 private:
  static constexpr std::array kWithData = {
      Collective::kAllReduce, Collective::kAllReduce, Collective::kBroadcast,
      Collective::kReduce,    Collective::kAllGather, Collective::kReduceScatter,
      Collective::kGather,    Collective::kScatter,   Collective::kAllToAll};

  void lay_out_shares(std::mt19937& own) {
    Call& call = operation->call;
    call.request.algorithm = Algorithm::kAuto;
    std::vector<float> sent;
    for (int peer = 0; peer < size_; ++peer) {
      call.input_sizes.push_back(share_between(call.request, rank_, peer, share_));
      call.output_sizes.push_back(share_between(call.request, peer, rank_, share_));
      for (size_t i = 0; i < call.input_sizes.back(); ++i)
        sent.push_back(input_of(rank_, i + peer));
      for (size_t i = 0; i < call.output_sizes.back(); ++i) {
        received_.push_back(input_of(peer, i + rank_));
      }
    }
    output_ = std::make_unique<Scattered>(received_.size(), own, call.output);
    shards_ = std::make_unique<Scattered>(sent.size(), own, call.shards);
    for (size_t i = 0; i < sent.size(); ++i) (*shards_)[i] = sent[i];
  }

  float expected(const Request& request, size_t index) const {
    if (is_personalized(request.collective)) return received_[index];
    if (request.collective == Collective::kBroadcast) return input_of(request.root, index);
    if (request.collective == Collective::kAllGather) {
      return input_of(static_cast<int>(index / share_), index % share_);
    }
    if (request.collective == Collective::kReduce && rank_ != request.root) {
      return input_of(rank_, index);
    }
    if (request.collective == Collective::kReduceScatter) index += rank_ * share_;
    float sum = 0;
    for (int rank = 0; rank < size_; ++rank) sum += input_of(rank, index);
    return sum;
  }

  int rank_;
  int size_;
  size_t share_;
  std::unique_ptr<Scattered> output_;
  std::unique_ptr<Scattered> shards_;
  std::vector<float> received_;  // what a personalized collective must leave
};

// One end of a transfer. Its values tell it from every other.
class TransferEnd {
 public:
  TransferEnd(const Request& request, uint64_t tag, size_t count, size_t number, std::mt19937& own)
      : values_(count, own, operation->call.output), number_(number) {
    Call& call = operation->call;
    call.request = request;
    call.dtype = DType::kFloat32;
    call.tag = tag;
    for (size_t i = 0; i < count && request.collective == Collective::kSend; ++i) {
      values_[i] = input_of(0, i + number);
    }
  }

  void verify() const {
    for (size_t i = 0; i < values_.size(); ++i) {
      if (values_[i] != input_of(0, i + number_)) FAIL(text("transfer ", number_, " is wrong"));
    }
  }

  std::shared_ptr<Operation> operation = std::make_shared<Operation>();

 private:
  Scattered values_;
  size_t number_;
};

// Random pairs send. Each rank posts its ends in an order of its own, but for that within a tag.
void use_transfers(Communicator& communicator, int rank, const Job& job, unsigned seed) {
  constexpr size_t kTransfers = 24;
  constexpr uint64_t kSharedTags = 3;
  const size_t size = job.hosts.size();
  std::mt19937 shared(seed);
  std::mt19937 own(shared() + rank);
  std::vector<TransferEnd> ends;
  for (size_t number = 0; number < kTransfers && size > 1; ++number) {
    const auto sender = static_cast<int>(below(shared, size));
    const auto receiver = static_cast<int>((sender + 1 + below(shared, size - 1)) % size);
    const auto lane = static_cast<int>(below(shared, job.lanes));
    const size_t count = below(shared, size_t{1} << below(shared, 20));
    const bool is_from_anyone = below(shared, 4) == 0;
    const uint64_t tag = is_from_anyone ? kSharedTags + number : below(shared, kSharedTags);
    if (rank != sender && rank != receiver) continue;
    Request request{.collective = Collective::kSend, .root = receiver, .lane = lane};
    if (rank == receiver) {
      request.collective = Collective::kRecv;
      request.root = is_from_anyone ? kAnySource : sender;
    }
    ends.emplace_back(request, tag, count, number, own);
  }
  std::ranges::stable_sort(ends, {}, [salt = own()](const TransferEnd& end) {
    return mix(salt, end.operation->call.tag);
  });
  for (const TransferEnd& end : ends) {
    std::this_thread::sleep_for(std::chrono::microseconds(below(own, 4) == 0 ? 500 : 0));
    communicator.submit(end.operation, {});
  }
  for (const TransferEnd& end : ends) {
    communicator.wait(*end.operation, nullptr, {});
    end.verify();
  }
}

// Blocking and asynchronous calls with random delays. `midway` runs between two of them.
void use_lane(Communicator& communicator, int rank, int size, int lane, unsigned seed,
              const std::function<void()>& midway = {}) {
  constexpr int kTrials = 12;
  std::mt19937 shared(seed * 16 + lane);
  std::mt19937 own(shared() + rank);
  std::vector<Trial> trials;
  trials.reserve(kTrials);
  for (int i = 0; i < kTrials; ++i) {
    const Trial& trial = trials.emplace_back(rank, size, lane, shared, own);
    if (below(own, 4) == 0)
      std::this_thread::sleep_for(std::chrono::microseconds(below(own, 2000)));
    if (midway && i == static_cast<int>(seed % kTrials)) midway();
    if (below(own, 2) == 0) {
      communicator.submit(trial.operation, {});
    } else {
      communicator.run(*trial.operation, {});
      trial.verify();
    }
  }
  for (const Trial& trial : trials) {
    communicator.wait(*trial.operation, nullptr, {});
    trial.verify();
  }
}

Job random_job(unsigned seed, size_t fewest_ranks) {
  std::mt19937 random(seed);
  Job job{std::vector<int>(fewest_ranks + seed % (9 - fewest_ranks)),
          1 + static_cast<int>(below(random, 3))};
  job.always_stripes = seed % 2 == 0;
  const size_t hosts = 1 + below(random, job.hosts.size());
  for (size_t rank = 0; rank < job.hosts.size(); ++rank)
    job.hosts[rank] = static_cast<int>(rank % hosts);
  return job;
}

TEST_CASE("random collectives and transfers are right") {
  for (unsigned seed = 0; seed < 16; ++seed) {
    const Job job = random_job(seed, 1);
    const auto size = static_cast<int>(job.hosts.size());
    run_ranks(job, [&](Communicator& communicator, int rank) {
      std::vector<std::future<void>> lanes(job.lanes);
      for (int lane = 0; lane < job.lanes; ++lane) {
        lanes[lane] = std::async(std::launch::async,
                                 [&, lane] { use_lane(communicator, rank, size, lane, seed); });
      }
      use_transfers(communicator, rank, job, seed);
      for (auto& lane : lanes) lane.get();
    });
  }
}

// The memory is freed as the exception leaves use_lane, so a sanitizer sees any later access.
TEST_CASE("a failure lets go of all memory") {
  for (unsigned seed = 0; seed < 14; ++seed) {
    const Job job = random_job(seed, 2);
    const auto size = static_cast<int>(job.hosts.size());
    const int quitter = static_cast<int>(seed) % size;
    run_ranks(job, [&](Communicator& communicator, int rank) {
      // They fail or finish, depending on when the rank quits.
      const auto transfers =
          std::async(std::launch::async, [&] { use_transfers(communicator, rank, job, seed); });
      try {
        use_lane(communicator, rank, size, 0, seed, [&] {
          if (rank == quitter) communicator.abort("quit");
        });
        FAIL("finished without the rank that quit");
      } catch (const Error& error) {
        REQUIRE_MESSAGE(error.failure().ranks == std::vector{quitter}, text(error.what()));
      }
      transfers.wait();
    });
  }
}

// In a job each end maps the memory at an address of its own, which hides it from ThreadSanitizer.
TEST_CASE("slots pass safely between two ends") {
  constexpr size_t kSlotBytes = 256;
  constexpr uint64_t kMessages = 4000;
  const auto memory = std::make_shared<Mapping>(ShmChannel::shared_bytes(kSlotBytes));
  ShmChannel asker(1, true, memory, 0, kSlotBytes, std::make_shared<Doorbell>());
  ShmChannel answerer(0, false, memory, 0, kSlotBytes, std::make_shared<Doorbell>());
  // An arrival after a miss must show as movement, or the engine could sleep unarmed.
  REQUIRE(
      (answerer.peek(7, 0, nullptr) == nullptr && !answerer.take_movement() && asker.has_room()));
  Outgoing empty{.tag = 7};
  asker.send(empty, false);
  REQUIRE((answerer.peek(7, 0, nullptr) != nullptr && answerer.take_movement()));
  answerer.release();

  const auto length = [](uint64_t number) { return 1 + number * 37 % kSlotBytes; };
  const std::jthread answering([&] {
    for (uint64_t number = 0; number < kMessages; std::this_thread::yield()) {
      const std::byte* question = answerer.peek(number, length(number), nullptr);
      if (question == nullptr || !answerer.has_room()) continue;
      const bool is_reply = number % 3 != 0;
      std::byte* answer = answerer.slot(length(number), is_reply);
      for (size_t i = 0; i < length(number); ++i) answer[i] = ~question[i];
      Outgoing message{number, answer, length(number)};
      answerer.send(message, is_reply);
      answerer.release();
      ++number;
    }
  });
  size_t wrong = 0;
  for (uint64_t sent = 0, received = 0; received < kMessages; std::this_thread::yield()) {
    for (; sent < kMessages && asker.has_room(); ++sent) {
      const std::vector question(length(sent), static_cast<std::byte>(sent));
      Outgoing message{sent, question.data(), question.size()};
      asker.send(message, false);
    }
    while (const std::byte* answer = asker.peek(received, length(received), nullptr)) {
      wrong += length(received) -
               std::count(answer, answer + length(received), ~static_cast<std::byte>(received));
      asker.release();
      ++received;
    }
  }
  REQUIRE(wrong == 0);
}

}  // namespace
}  // namespace bucketline::testing
