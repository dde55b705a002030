// delay-line MICROSECONDS NEAR FAR [NEAR FAR ...]
//
// Stands in for netem. It makes pairs of TAP devices, and passes each frame from one of a pair to
// the other: at once from FAR, and after the delay from NEAR. So TCP sees the real round trip.

#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <deque>
#include <vector>

#include <fmt/format.h>

#include "common/base/clock.h"
#include "common/memory/bytes.h"
#include "common/os/posix.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

/// With offloads a frame is up to 64 KiB, which keeps this program's share of the CPU small.
Descriptor make_tap(const std::string& name) {
  Descriptor tap(open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC), "open /dev/net/tun");
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  if (ioctl(tap.get(), TUNSETIFF, &request) != 0 ||
      ioctl(tap.get(), TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0) {
    throw UnavailableError("cannot make the TAP device " + name);
  }
  return tap;
}

struct Frame {
  Time due;
  int to;
  Bytes bytes;
};

void pass_on(int to, const void* frame, size_t size) {
  // A device that is down loses the frame, as a cable would.
  [[maybe_unused]] const ssize_t written = write(to, frame, size);
}

[[noreturn]] void forward(Duration delay, const std::vector<Descriptor>& taps) {
  std::vector<pollfd> items;
  items.reserve(taps.size());
  for (const Descriptor& tap : taps) items.push_back({.fd = tap.get(), .events = POLLIN});
  std::vector<char> buffer(size_t{1} << 17U);
  for (std::deque<Frame> held;;) {
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(
        held.empty() ? std::chrono::hours(1) : held.front().due - Clock::now());
    poll(items.data(), items.size(), std::max(static_cast<int>(wait.count()), 0));
    for (size_t i = 0; i < items.size(); ++i) {
      const int other = items[i ^ 1U].fd;
      for (ssize_t size = 0;
           items[i].revents != 0 && (size = read(items[i].fd, buffer.data(), buffer.size())) > 0;) {
        if (i % 2 == 1) pass_on(other, buffer.data(), size);
        if (i % 2 == 0)
          held.push_back({Clock::now() + delay, other, Bytes::copy_of(buffer.data(), size)});
      }
    }
    for (; !held.empty() && held.front().due <= Clock::now(); held.pop_front())
      pass_on(held.front().to, held.front().bytes.data(), held.front().bytes.size());
  }
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::vector<shardstep::Descriptor> taps;
  for (size_t i = 1; i < arguments.size(); ++i) taps.push_back(shardstep::make_tap(arguments[i]));
  fmt::print(stderr, "ready\n");
  shardstep::forward(std::chrono::microseconds(std::stoll(arguments.at(0))), taps);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
