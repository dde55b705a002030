#include "storage/files/data_dir.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <cerrno>
#include <charconv>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "shardstep/error.h"
#include "storage/files/files.h"
#include "storage/files/json_integer.h"

namespace shardstep {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kIdDigits = 16;

uint64_t read_server_id(const std::filesystem::path& file) {
  const Bytes text = map_file(file);
  const auto damaged = [&] {
    return DataError(
        fmt::format("{} is damaged, or is not a Shardstep server's. Restore it, or use "
                    "another --data-dir.",
                    quote(file.string())));
  };
  try {
    const auto json = nlohmann::json::parse(text.at<char>(), text.at<char>(text.size()));
    if (const int format = json_integer<int>(json.at("format")); format > kFormatVersion) {
      throw DataError(fmt::format("{} has format {}, and this release reads up to {}. Upgrade it.",
                                  quote(file.string()), format, kFormatVersion));
    }
    const std::string digits = json.at("server_id");
    uint64_t id = 0;
    const char* end = digits.data() + digits.size();
    if (digits.size() != kIdDigits || std::from_chars(digits.data(), end, id, 16).ptr != end) {
      throw damaged();
    }
    return id;
  } catch (const nlohmann::json::exception&) {
    throw damaged();
  } catch (const std::invalid_argument&) {
    throw damaged();
  }
}

}  // namespace

DataDir::DataDir(const std::filesystem::path& path) {
  const std::string name = quote(path.string());
  if (std::error_code error; !create_directories(path, error) && error) {
    throw DataError(fmt::format("cannot make the data folder {}: {}.", name, error.message()));
  }
  lock_ = Descriptor(open((path / "server.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                     "write to the data folder " + name);
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    throw UnavailableError(
        errno == EWOULDBLOCK
            ? fmt::format("another server is using {}. Give each its own --data-dir.", name)
            : fmt::format("cannot lock the data folder {}: {}.", name, errno_text()));
  }
  const std::filesystem::path file = path / "server.json";
  // Any other trouble is for the read to name: a new id would make this another server.
  if (std::error_code error;
      symlink_status(file, error).type() == std::filesystem::file_type::not_found) {
    const nlohmann::json json = {{"format", kFormatVersion},
                                 {"server_id", fmt::format("{:016x}", random_id())}};
    const std::string text = json.dump() + "\n";
    replace_file(file, std::array{std::string_view(text)});
  }
  server_id_ = read_server_id(file);
}

}  // namespace shardstep
