#include "deploy/cli/doctor/link_rate.h"

#include <algorithm>
#include <cstring>
#include <deque>

namespace shardstep {

Duration measure_round_trip(ServerConnection& server) {
  Duration shortest = Duration::max();
  for (int i = 0; i < 5; ++i) {
    const Time began = Clock::now();
    server.send(Message({}, msg::Hello{}));
    server.receive();
    shortest = std::min(shortest, Clock::now() - began);
  }
  return shortest;
}

double measure_rate(ServerConnection& server, Duration round_trip) {
  // Together these stay well below what a server lets a peer leave unread.
  constexpr size_t kInFlight = 8;
  constexpr size_t kLargestPiece = size_t{1} << 20U;
  constexpr std::chrono::milliseconds kWarmUp(500);
  constexpr std::chrono::milliseconds kMeasured(1000);
  constexpr std::chrono::milliseconds kLongestQueue(50);

  const Bytes zeros = Bytes::allocate(kLargestPiece);
  std::memset(zeros.data(), 0, zeros.size());
  std::deque<std::pair<Time, size_t>> sent;
  size_t piece = size_t{8} << 10U;
  // Pieces grow until they queue, so that a slow link is not left with seconds of them.
  const auto exchange_until = [&](Time end) {
    uint64_t bytes = 0;
    do {
      while (sent.size() < kInFlight) {
        server.send(Message({}, msg::Hello{}, zeros.slice(0, piece)));
        sent.emplace_back(Clock::now(), piece);
      }
      server.receive();
      const auto [began, size] = sent.front();
      sent.pop_front();
      bytes += size;
      if (size == piece && Clock::now() - began < round_trip + kLongestQueue)
        piece = std::min(2 * piece, kLargestPiece);
    } while (Clock::now() < end);
    return bytes;
  };
  exchange_until(Clock::now() + kWarmUp + 10 * round_trip);
  const Time began = Clock::now();
  const uint64_t bytes = exchange_until(began + kMeasured + 10 * round_trip);
  const double rate = static_cast<double>(bytes) / seconds(Clock::now() - began);
  for (; !sent.empty(); sent.pop_front()) server.receive();
  return rate;
}

}  // namespace shardstep
