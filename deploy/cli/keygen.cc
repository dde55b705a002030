#include "deploy/cli/keygen.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "common/net/access.h"
#include "common/os/posix.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

constexpr const char* kServerKey = "server.key";

void refuse_existing(const std::filesystem::path& path) {
  if (std::error_code ignored; !exists(path, ignored)) return;
  throw UsageError(quote(path.string()) +
                   " exists, and whoever uses it would be locked out. Remove it first.");
}

void write_secret(const std::filesystem::path& path, const std::string& text) {
  refuse_existing(path);
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600),
                        "create " + quote(path.string()));
  if (write(file.get(), text.data(), text.size()) == static_cast<ssize_t>(text.size()) &&
      fsync(file.get()) == 0) {
    return;
  }
  const std::string why = errno_text();
  unlink(path.c_str());
  throw UnavailableError(fmt::format("cannot write {}: {}.", quote(path.string()), why));
}

void enrol(KeyFile& servers, const std::filesystem::path& folder, const std::string& name) {
  KeyFile client = KeyFile::generate();
  servers.clients[name] = std::exchange(client.server, servers.server);
  write_secret(folder / (name + ".key"), client.text());
}

}  // namespace

void make_token(const std::filesystem::path& file) {
  std::array<uint8_t, 32> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    throw UnavailableError(fmt::format("the system gives no random bytes: {}.", errno_text()));
  }
  write_secret(file, fmt::format("{:02x}\n", fmt::join(bytes, "")));
  fmt::print("wrote {}. Name it in SHARDSTEP_TOKEN_FILE for servers and workers.\n",
             printable(file.string()));
}

void make_keys(const std::filesystem::path& folder) {
  refuse_existing(folder / kServerKey);
  std::error_code ignored;  // Writing the files will tell.
  create_directories(folder, ignored);
  KeyFile servers = KeyFile::generate();
  enrol(servers, folder, "client");
  write_secret(folder / kServerKey, servers.text());
  fmt::print(
      "wrote {} for servers and {} for workers. Name them in --key-file or SHARDSTEP_KEY_FILE.\n",
      printable((folder / kServerKey).string()), printable((folder / "client.key").string()));
}

void add_client_key(const std::filesystem::path& folder, const std::string& name) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_';
  };
  if (name.empty() || !std::all_of(name.begin(), name.end(), is_plain)) {
    throw UsageError(
        fmt::format("a client's name has letters, digits, - and _, and {} does not.", quote(name)));
  }
  // Two at once would each drop the other's client.
  const Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC),
                        "open " + quote(folder.string()));
  flock(lock.get(), LOCK_EX);
  const std::filesystem::path path = folder / kServerKey;
  KeyFile servers = KeyFile::parse(read_secret_file(path), quote(path.string()));
  if (!servers.is_for_servers()) throw UsageError(quote(path.string()) + " is a client's key.");
  if (servers.clients.contains(name)) {
    throw UsageError(fmt::format("{} has a client {} already.", quote(path.string()), quote(name)));
  }
  enrol(servers, folder, name);
  const std::filesystem::path draft = folder / fmt::format(".{}-{:x}", kServerKey, random_id());
  write_secret(draft, servers.text());
  rename(draft, path);
  fmt::print("wrote {}. Servers admit it once they restart with the new {}.\n",
             printable((folder / (name + ".key")).string()), kServerKey);
}

}  // namespace shardstep
