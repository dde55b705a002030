#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardstep {

/// A file from `shardstep keygen`. Keys are CURVE keys in Z85.
struct KeyFile {
  std::string secret;
  /// The public key of the cluster's servers.
  std::string server;
  /// Only in the servers' file: the public keys that they admit, by name.
  std::map<std::string, std::string> clients;

  /// A new key pair, as the servers' file without clients.
  static KeyFile generate();
  /// Throws UsageError, which names `source` and never quotes the text.
  static KeyFile parse(std::string_view text, const std::string& source);
  std::string text() const;
  std::string public_key() const;
  bool is_for_servers() const { return public_key() == server; }
};

/// What a process shows to be let in, and what a server asks for. At most one of the two is set.
struct Access {
  std::optional<std::string> token;
  std::optional<KeyFile> key;

  /// From whichever file is given, else from SHARDSTEP_TOKEN, SHARDSTEP_TOKEN_FILE, SHARDSTEP_KEY
  /// or SHARDSTEP_KEY_FILE. Throws UsageError.
  static Access find(const std::optional<std::string>& token_file,
                     const std::optional<std::string>& key_file);

  /// "none", "token" or "key".
  std::string_view kind() const { return key ? "key" : token ? "token" : "none"; }
};

/// The token in `file` if that is given, else in `variable` or in the file that its _FILE twin
/// names. Throws UsageError.
std::optional<std::string> find_token(const std::optional<std::string>& file,
                                      const std::string& variable);

/// A file of up to 1 MiB. Throws UsageError.
std::string read_secret_file(const std::string& path);

/// Takes as long wherever the two differ.
bool same_secret(std::string_view offered, std::string_view secret);

}  // namespace shardstep
