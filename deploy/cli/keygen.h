#pragma once

#include <filesystem>
#include <string>

// `shardstep keygen`. Files are readable by their owner alone, and no secret is ever overwritten.

namespace shardstep {

void make_token(const std::filesystem::path& file);
/// Writes server.key and client.key.
void make_keys(const std::filesystem::path& folder);
/// Writes NAME.key, and enters it in server.key.
void add_client_key(const std::filesystem::path& folder, const std::string& name);

}  // namespace shardstep
