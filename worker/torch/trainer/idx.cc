#include "worker/torch/trainer/idx.h"

#include <zlib.h>

#include <algorithm>
#include <memory>
#include <regex>
#include <set>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/manifest.h"
#include "shardstep/error.h"

namespace shardstep::trainer {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void reject(const fs::path& path, std::string_view why) {
  throw DataError(fmt::format("{} {}.", quote(path.string()), why));
}

/// Up to `count` bytes. It grows as they come, since a damaged header may promise any number.
std::vector<uint8_t> read_up_to(gzFile file, const fs::path& path, uint64_t count) {
  constexpr uint64_t kPiece = uint64_t{1} << 20U;
  std::vector<uint8_t> bytes;
  while (bytes.size() < count) {
    const size_t before = bytes.size();
    bytes.resize(std::min(count, before + kPiece));
    const int got = gzread(file, &bytes[before], static_cast<unsigned>(bytes.size() - before));
    int code = Z_OK;
    gzerror(file, &code);
    if (code == Z_ERRNO) reject(path, "cannot be read: " + errno_text());
    if (code == Z_BUF_ERROR) reject(path, "is cut short: its gzip stream has no end");
    if (got < 0) reject(path, "is damaged: its gzip stream does not decode");
    bytes.resize(before + got);
    if (got == 0) break;
  }
  return bytes;
}

std::optional<fs::path> find_file(const fs::path& folder, std::string_view split,
                                  std::string_view part) {
  const std::regex pattern(
      fmt::format(R"(([^.].*[-_.])?({})[-_.]{}[-_.]idx\d[-_.]ubyte(\.gz)?)", split, part),
      std::regex::icase);
  std::set<fs::path> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (!entry.is_directory() && std::regex_match(entry.path().filename().string(), pattern)) {
      found.insert(entry.path());
    }
  }
  // torchvision keeps each archive beside what it unpacked from it.
  for (const fs::path& path : std::set(found)) found.erase(path.string() + ".gz");
  if (found.size() > 1) {
    reject(folder, fmt::format("has both {} and {}. Keep one data set in a folder",
                               quote(found.begin()->filename().string()),
                               quote(found.rbegin()->filename().string())));
  }
  return found.empty() ? std::nullopt : std::optional(*found.begin());
}

std::optional<LabelledImages> read_split(const fs::path& folder, std::string_view split) {
  const auto images = find_file(folder, split, "images");
  const auto labels = find_file(folder, split, "labels");
  if (!images && !labels) return std::nullopt;
  if (!images) reject(*labels, "has no images file beside it");
  if (!labels) reject(*images, "has no labels file beside it");

  LabelledImages set{read_idx(*images), read_idx(*labels)};
  const auto& shape = set.images.shape;
  if ((shape.size() != 3 && shape.size() != 4) || set.images.values.empty()) {
    reject(*images, fmt::format("has shape {}, which is not that of images", format_shape(shape)));
  }
  if (set.labels.shape.size() != 1) {
    reject(*labels, fmt::format("has shape {}, which is not that of labels",
                                format_shape(set.labels.shape)));
  }
  if (shape[0] != set.labels.shape[0]) {
    reject(*images, fmt::format("has {} images, but {} has {} labels", shape[0],
                                quote(labels->string()), set.labels.shape[0]));
  }
  return set;
}

}  // namespace

IdxFile read_idx(const fs::path& path) {
  constexpr uint8_t kUnsignedBytes = 0x08;
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) reject(path, "cannot be read: " + errno_text());

  const auto magic = read_up_to(file.get(), path, 4);
  if (magic.size() < 4) reject(path, "is cut short inside its header");
  if (magic[0] != 0 || magic[1] != 0) reject(path, "is not an IDX file");
  if (magic[2] != kUnsignedBytes) {
    reject(path,
           fmt::format("has IDX type {:#04x}, and only unsigned bytes are supported", magic[2]));
  }
  IdxFile idx{.path = path};
  uint64_t count = 1;
  for (int dimension = 0; dimension < magic[3]; ++dimension) {
    const auto big_endian = read_up_to(file.get(), path, 4);
    if (big_endian.size() < 4) reject(path, "is cut short inside its header");
    int64_t size = 0;
    for (const uint8_t byte : big_endian) size = size * 256 + byte;
    idx.shape.push_back(size);
    if (__builtin_mul_overflow(count, size, &count)) reject(path, "has an impossible shape");
  }
  idx.values = read_up_to(file.get(), path, count);
  if (idx.values.size() < count) {
    reject(path, fmt::format("is cut short: its shape {} needs {} bytes, and it has {}",
                             format_shape(idx.shape), count, idx.values.size()));
  }
  gzclearerr(file.get());  // Or zlib would stop at the end of the file, checksum or no checksum.
  if (!read_up_to(file.get(), path, 1).empty()) {
    reject(path, fmt::format("has more data than its shape {} needs", format_shape(idx.shape)));
  }
  return idx;
}

ImageFolder read_image_folder(const fs::path& folder) try {
  if (!is_directory(folder)) {
    reject(folder, exists(folder) ? "is not a folder. Give the folder that holds the IDX files"
                                  : "does not exist");
  }
  auto train = read_split(folder, "train");
  if (!train) reject(folder, "has no file named like train-images-idx3-ubyte[.gz]");
  auto test = read_split(folder, "t10k|test");
  if (test) {
    const auto one = [](const IdxFile& images) { return std::span(images.shape).subspan(1); };
    if (format_shape(one(test->images)) != format_shape(one(train->images))) {
      reject(
          test->images.path,
          fmt::format("has images of {}, but those of {} are {}", format_shape(one(test->images)),
                      quote(train->images.path.string()), format_shape(one(train->images))));
    }
    const auto highest = [](const IdxFile& labels) {
      return *std::max_element(labels.values.begin(), labels.values.end());
    };
    if (highest(test->labels) > highest(train->labels)) {
      reject(
          test->labels.path,
          fmt::format("has the label {}, but those of {} only go up to {}", highest(test->labels),
                      quote(train->labels.path.string()), highest(train->labels)));
    }
  }
  return {std::move(*train), std::move(test)};
} catch (const fs::filesystem_error& error) {
  reject(folder, "cannot be read: " + error.code().message());
}

}  // namespace shardstep::trainer
