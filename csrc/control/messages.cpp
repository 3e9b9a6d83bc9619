#include "control/messages.h"

#include <string_view>
#include <utility>

namespace bucketline {
namespace {

constexpr uint8_t kFailureType = 3;  // after the reasons for a report
constexpr uint8_t kAuditType = 4;
constexpr uint8_t kCauseType = 5;
constexpr size_t kLongestText = 4096;
constexpr uint32_t kLongestMessage = 1U << 19U;

void require(bool condition) {
  if (!condition) throw Error("malformed control message");
}

template <typename Value>
void put(std::string& bytes, const Value& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename Value>
Value take(std::string_view& bytes) {
  Value value{};
  require(bytes.size() >= sizeof value);
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

void put_failure(std::string& bytes, const Failure& failure) {
  put(bytes, failure.kind);
  put(bytes, static_cast<uint32_t>(failure.ranks.size()));
  for (const int32_t rank : failure.ranks) put(bytes, rank);
  bytes.append(failure.message, 0, kLongestText);
}

Failure parse_failure(std::string_view body, int world_size) {
  Failure failure{take<FailureKind>(body), {}, {}};
  const auto count = take<uint32_t>(body);
  require(failure.kind <= FailureKind::kTimeout && std::cmp_less_equal(count, world_size));
  for (uint32_t i = 0; i < count; ++i) {
    failure.ranks.push_back(take<int32_t>(body));
    require(failure.ranks.back() >= 0 && failure.ranks.back() < world_size);
  }
  require(body.size() <= kLongestText);
  failure.message = body;
  return failure;
}

Report parse_report(uint8_t type, std::string_view body, size_t lanes, int world_size) {
  const auto take_view = [&] {
    const auto view = take<LaneView>(body);
    require(view.call.is_valid());
    return view;
  };
  require(type < kFailureType);
  Report report{static_cast<Report::Reason>(type), {}};
  while (report.lanes.size() < lanes) report.lanes.push_back(take_view());
  report.transfers = take_view();
  report.awaited_peer = take<int32_t>(body);
  require(body.empty() && report.awaited_peer >= -1 && report.awaited_peer < world_size);
  return report;
}

Audit parse_audit(std::string_view body, size_t lanes) {
  const auto audit = take<Audit>(body);
  require(body.empty() && audit.is_question <= 1 && audit.lane < lanes &&
          audit.digest.last.is_valid());
  return audit;
}

}  // namespace

std::string serialize(const ControlMessage& message) {
  std::string body;
  if (const auto* report = std::get_if<Report>(&message)) {
    put(body, report->reason);
    for (const LaneView& lane : report->lanes) put(body, lane);
    put(body, report->transfers);
    put(body, report->awaited_peer);
  } else if (const auto* audit = std::get_if<Audit>(&message)) {
    put(body, kAuditType);
    put(body, *audit);
  } else if (const auto* cause = std::get_if<Cause>(&message)) {
    put(body, kCauseType);
    put(body, cause->calls);
    put_failure(body, cause->failure);
  } else {
    put(body, kFailureType);
    put_failure(body, std::get<Failure>(message));
  }
  std::string bytes;
  put(bytes, static_cast<uint32_t>(body.size()));
  return bytes + body;
}

std::optional<ControlMessage> MessageParser::next() {
  std::string_view rest = pending_;
  if (rest.size() < sizeof(uint32_t)) return std::nullopt;
  const auto length = take<uint32_t>(rest);
  require(length <= kLongestMessage);
  if (rest.size() < length) return std::nullopt;
  std::string_view body = rest.substr(0, length);
  const auto type = take<uint8_t>(body);
  ControlMessage message;
  if (type == kFailureType) {
    message = parse_failure(body, job_size_);
  } else if (type == kAuditType) {
    message = parse_audit(body, lanes_);
  } else if (type == kCauseType) {
    const auto calls = take<uint64_t>(body);
    message = Cause{calls, parse_failure(body, job_size_)};
  } else {
    message = parse_report(type, body, lanes_, world_size_);
  }
  pending_.erase(0, sizeof length + length);
  return message;
}

}  // namespace bucketline
