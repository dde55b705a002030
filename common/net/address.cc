#include "common/net/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include <fmt/format.h>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

// Quotes are here because an environment file or a YAML value often leaves them in.
constexpr std::string_view kSeparators = ",; \t\r\n\"'";

[[noreturn]] void reject(std::string_view text, std::string_view why) {
  throw UsageError(fmt::format(
      "{} is not a server address: {}. Write host:port, as in 127.0.0.1:7100 or [::1]:7100.",
      quote(text), why));
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

bool is_host_name(std::string_view host) {
  const auto alphanumeric = [](unsigned char c) { return std::isalnum(c) != 0; };
  return alphanumeric(host.front()) && std::all_of(host.begin(), host.end(), [&](char c) {
           return alphanumeric(c) || c == '.' || c == '-' || c == '_';
         });
}

bool is_ipv6(const std::string& host) {
  in6_addr parsed{};
  return inet_pton(AF_INET6, host.substr(0, host.find('%')).c_str(), &parsed) == 1;
}

/// Checks all but an empty or wildcard host and port 0, which only a listener may have.
Address split_address(std::string_view text) {
  const std::string lowered = lowercase(text);
  std::string_view rest = lowered;
  if (rest.starts_with("tcp://")) rest.remove_prefix(6);
  if (rest.find("://") != std::string_view::npos) reject(text, "only tcp:// is supported");
  if (rest.ends_with('/')) rest.remove_suffix(1);

  const size_t colon = rest.rfind(':');
  if (colon == std::string_view::npos || rest.ends_with(']')) reject(text, "it has no port");
  const std::string_view host = rest.substr(0, colon);
  const std::string_view port = rest.substr(colon + 1);

  Address address{.host = std::string(host)};
  if (host.starts_with('[') && host.ends_with(']')) {
    address.host = host.substr(1, host.size() - 2);
    if (!is_ipv6(address.host)) reject(text, "the part in brackets is not an IPv6 address");
  } else if (host.find(':') != std::string_view::npos) {
    reject(text, "an IPv6 address needs brackets");
  } else if (!host.empty() && host != "*" && !is_host_name(host)) {
    reject(text, "the host has a character that no host name has");
  }
  const auto [end, error] = std::from_chars(port.begin(), port.end(), address.port);
  if (error != std::errc() || end != port.end()) {
    reject(text, "the port is not a number from 1 to 65535");
  }
  return address;
}

}  // namespace

std::string Address::str() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

bool is_loopback(std::string_view host) {
  const bool is_numeric = host.find_first_not_of("0123456789.") == std::string_view::npos;
  return host == "localhost" || host == "::1" || (is_numeric && host.starts_with("127."));
}

Address parse_address(std::string_view text) {
  Address address = split_address(text);
  if (address.host.empty() || address.host == "*") reject(text, "it has no host");
  if (address.port == 0) reject(text, "the port is not a number from 1 to 65535");
  return address;
}

Address parse_listen_address(std::string_view text) {
  const bool port_only = !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
  Address address = split_address(port_only ? fmt::format(":{}", text) : std::string(text));
  if (address.host.empty()) address.host = "127.0.0.1";
  if (address.host == "*") address.host = "0.0.0.0";
  return address;
}

std::vector<Address> parse_server_list(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);  // A Windows file's byte order mark.
  std::vector<Address> servers;
  for (size_t begin = text.find_first_not_of(kSeparators); begin != std::string_view::npos;) {
    const size_t end = text.find_first_of(kSeparators, begin);
    Address address = parse_address(text.substr(begin, end - begin));
    if (std::find(servers.begin(), servers.end(), address) != servers.end()) {
      throw UsageError(fmt::format("the server list has {} twice.", address.str()));
    }
    servers.push_back(std::move(address));
    begin = text.find_first_not_of(kSeparators, end);
  }
  if (servers.empty()) {
    throw UsageError("the server list is empty. Write it as host:port,host:port.");
  }
  return servers;
}

}  // namespace shardstep
