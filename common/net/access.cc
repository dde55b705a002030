#include "common/net/access.h"

#include <fcntl.h>
#include <unistd.h>
#include <zmq.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/os/posix.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

constexpr int kKeyFormat = 1;
constexpr size_t kKeyCharacters = 40;
constexpr size_t kShortestToken = 16;
/// ZeroMQ's limit on a password.
constexpr size_t kLongestToken = 255;

using KeyText = std::array<char, kKeyCharacters + 1>;

struct Secret {
  std::string text;
  std::string source;
};

std::optional<Secret> find_secret(const std::optional<std::string>& file,
                                  const std::string& variable) {
  if (file) return Secret{read_secret_file(*file), quote(*file)};
  const auto text = environment(variable.c_str());
  const auto path = environment((variable + "_FILE").c_str());
  if (text && path)
    throw UsageError(fmt::format("{0} and {0}_FILE are both set. Keep one.", variable));
  if (text) return Secret{*text, variable};
  if (!path) return std::nullopt;
  const std::string name(trim(*path));
  return Secret{read_secret_file(name), quote(name)};
}

bool is_key(const std::string& text) {
  std::array<uint8_t, 32> bytes{};
  return text.size() == kKeyCharacters && text.find('\0') == std::string::npos &&
         zmq_z85_decode(bytes.data(), text.c_str()) != nullptr;
}

UnavailableError no_curve() {
  return UnavailableError("this ZeroMQ was built without CURVE, so it cannot use keys.");
}

}  // namespace

KeyFile KeyFile::generate() {
  KeyText open{};
  KeyText secret{};
  if (zmq_curve_keypair(open.data(), secret.data()) != 0) throw no_curve();
  return {.secret = secret.data(), .server = open.data()};
}

KeyFile KeyFile::parse(std::string_view text, const std::string& source) {
  const auto malformed = [&](std::string_view why) {
    return UsageError(fmt::format("{} is not a key from `shardstep keygen`. {}", source, why));
  };
  KeyFile key;
  try {
    const auto json = nlohmann::json::parse(text);
    if (!json.at("format").is_number_integer())
      throw malformed("Its format is not a whole number.");
    if (const int64_t format = json.at("format"); format != kKeyFormat) {
      throw UsageError(fmt::format("{} is a key of format {}, and this release reads format {}.",
                                   source, format, kKeyFormat));
    }
    key = {json.at("secret"), json.at("server"), json.value("clients", key.clients)};
  } catch (const nlohmann::json::parse_error& error) {  // Its message would quote the secret.
    const std::string_view read = text.substr(0, error.byte - 1);
    throw malformed(fmt::format("It is not valid JSON at line {}.",
                                std::count(read.begin(), read.end(), '\n') + 1));
  } catch (const nlohmann::json::exception&) {
    throw malformed("Its format, secret, server or clients is missing or has another type.");
  }
  if (!is_key(key.secret) || !is_key(key.server) ||
      !std::all_of(key.clients.begin(), key.clients.end(),
                   [](const auto& client) { return is_key(client.second); })) {
    throw malformed("One of its keys is not 40 characters of Z85.");
  }
  return key;
}

std::string KeyFile::text() const {
  nlohmann::ordered_json json = {{"format", kKeyFormat}, {"secret", secret}, {"server", server}};
  if (is_for_servers()) json["clients"] = clients;
  return json.dump(2) + "\n";
}

std::string KeyFile::public_key() const {
  KeyText open{};
  if (zmq_curve_public(open.data(), secret.c_str()) != 0) throw no_curve();
  return open.data();
}

Access Access::find(const std::optional<std::string>& token_file,
                    const std::optional<std::string>& key_file) {
  Access access;
  if (token_file || !key_file) access.token = find_token(token_file, "SHARDSTEP_TOKEN");
  if (key_file || !token_file) {
    if (const auto secret = find_secret(key_file, "SHARDSTEP_KEY")) {
      access.key = KeyFile::parse(secret->text, secret->source);
    }
  }
  if (access.token && access.key) {
    throw UsageError("both a token and a key are given, and a cluster uses one or the other.");
  }
  return access;
}

std::optional<std::string> find_token(const std::optional<std::string>& file,
                                      const std::string& variable) {
  const auto secret = find_secret(file, variable);
  if (!secret) return std::nullopt;
  const std::string_view token = trim(secret->text);
  if (token.size() < kShortestToken || token.size() > kLongestToken ||
      !std::all_of(token.begin(), token.end(), [](char c) { return c > ' ' && c <= '~'; })) {
    throw UsageError(fmt::format(
        "the token in {} must be one word of {} to {} ASCII characters. `shardstep keygen --token "
        "FILE` makes one.",
        secret->source, kShortestToken, kLongestToken));
  }
  return std::string(token);
}

std::string read_secret_file(const std::string& path) {
  constexpr size_t kLargest = size_t{1} << 20U;
  const auto unreadable = [&](const std::string& why) {
    // Somebody may have put the secret itself where its file's name belongs.
    const bool is_a_name =
        access(path.c_str(), F_OK) == 0 ||
        (path.find_first_of("/.") != std::string::npos && !path.starts_with('{'));
    return UsageError(fmt::format("cannot read the token or key file{}: {}.",
                                  is_a_name ? " " + quote(path) : "", why));
  };
  const int opened = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (opened < 0) throw unreadable(errno_text());
  const Descriptor file(opened, "open a file");
  std::string text;
  for (std::array<char, 4096> piece{};;) {
    const ssize_t count = read(file.get(), piece.data(), piece.size());
    if (count < 0) throw unreadable(errno_text());
    if (count == 0) return text;
    text.append(piece.data(), count);
    if (text.size() > kLargest) throw unreadable("it is too large");
  }
}

bool same_secret(std::string_view offered, std::string_view secret) {
  if (secret.empty()) return false;
  volatile size_t difference = offered.size() ^ secret.size();
  for (size_t i = 0; i < offered.size(); ++i) {
    difference = difference | static_cast<uint8_t>(offered[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

}  // namespace shardstep
