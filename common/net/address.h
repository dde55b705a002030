#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardstep {

struct Address {
  /// A name or a numeric address, without brackets.
  std::string host;
  uint16_t port = 0;

  /// "host:port", or "[::1]:port".
  std::string str() const;
  bool operator==(const Address&) const = default;
};

/// Whether the host is written as one that only this machine reaches. No name is looked up.
bool is_loopback(std::string_view host);

/// Reads "host:port", with an optional "tcp://". Throws UsageError.
Address parse_address(std::string_view text);

/// As parse_address(), but the host may be "*" or left out (loopback) and the port may be 0.
Address parse_listen_address(std::string_view text);

/// Reads addresses separated by commas, semicolons or white space. Throws UsageError for an empty
/// list or a repeated address.
std::vector<Address> parse_server_list(std::string_view text);

}  // namespace shardstep
