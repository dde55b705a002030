#include "storage/files/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/arithmetic.h"
#include "common/base/text.h"
#include "shardstep/error.h"
#include "storage/files/files.h"
#include "storage/files/json_integer.h"

namespace shardstep {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kLongestHeader = 100'000'000;
constexpr const char* kMetadata = "__metadata__";

// In the order of DType. The format has no name for complex128.
constexpr std::array<std::string_view, 11> kDTypeNames = {
    "F32", "F16", "BF16", "F64", "I64", "I32", "I16", "I8", "U8", "BOOL", "C64"};

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : path_(path), file_(map_file(path)) {}

  const Bytes& file() const { return file_; }

  TensorExtents read() {
    TensorExtents tensors;
    const nlohmann::json table = read_table();
    for (const auto& [name, entry] : table.items()) {
      if (name == kMetadata) continue;
      try {
        tensors.emplace(name, read_tensor(name, entry));
      } catch (const nlohmann::json::exception&) {
        fail_entry(name);
      } catch (const std::invalid_argument&) {
        fail_entry(name);
      }
    }
    std::sort(extents_.begin(), extents_.end());
    uint64_t covered = 0;
    for (const auto& [begin, end] : extents_) {
      if (begin != covered) fail("is damaged: its tensors overlap or leave a gap");
      covered = end;
    }
    if (covered != file_.size() - data_start_) fail("is damaged: it goes on after its last tensor");
    return tensors;
  }

 private:
  [[noreturn]] void fail(std::string_view why) const {
    throw DataError(fmt::format("{} {}.", quote(path_.string()), why));
  }

  [[noreturn]] void fail_entry(const std::string& name) const {
    fail(fmt::format("is damaged: the entry for {} is malformed", quote(name)));
  }

  nlohmann::json read_table() {
    uint64_t length = 0;
    if (file_.size() <= kLengthBytes) fail("is too short to be a safetensors file");
    std::memcpy(&length, file_.data(), kLengthBytes);
    if (std::string_view(file_.at<char>(), file_.size()).starts_with("PK\3\4") &&
        *file_.at<char>(kLengthBytes) != '{') {
      fail(
          "is a zip archive, as torch.save writes, and not a safetensors file. Save it with "
          "safetensors.torch.save_file");
    }
    if (length > kLongestHeader || *file_.at<char>(kLengthBytes) != '{') {
      fail("is not a safetensors file");
    }
    data_start_ = kLengthBytes + length;
    if (data_start_ > file_.size()) fail("is cut short inside its header");
    auto table = nlohmann::json::parse(file_.at<char>(kLengthBytes), file_.at<char>(data_start_),
                                       nullptr, /*allow_exceptions=*/false);
    if (!table.is_object()) fail("is damaged: its header is not JSON");
    return table;
  }

  TensorExtent read_tensor(const std::string& name, const nlohmann::json& entry) {
    const std::string type = entry.at("dtype");
    const auto* known = std::find(kDTypeNames.begin(), kDTypeNames.end(), type);
    if (known == kDTypeNames.end()) {
      fail(fmt::format("has {} with the unsupported dtype {}", quote(name), quote(type)));
    }
    TensorExtent tensor{static_cast<DType>(known - kDTypeNames.begin())};
    for (const auto& length : entry.at("shape").get_ref<const nlohmann::json::array_t&>())
      tensor.shape.push_back(json_integer<int64_t>(length));
    const nlohmann::json& offsets = entry.at("data_offsets");
    const auto [begin, end] = extents_.emplace_back(json_integer<uint64_t>(offsets.at(0)),
                                                    json_integer<uint64_t>(offsets.at(1)));
    uint64_t size = dtype_size(tensor.dtype);
    bool impossible = begin > end;
    for (const int64_t length : tensor.shape) {
      impossible = impossible || length < 0 || __builtin_mul_overflow(size, length, &size);
    }
    if (impossible || size != end - begin) {
      fail(fmt::format("is damaged: the size of {} does not fit its shape {}", quote(name),
                       format_shape(tensor.shape)));
    }
    if (end > file_.size() - data_start_) {
      fail(fmt::format("is cut short: {} ends at byte {}, and the file has {}", quote(name),
                       data_start_ + end, file_.size()));
    }
    tensor.offset = data_start_ + begin;
    return tensor;
  }

  using Extent = std::pair<uint64_t, uint64_t>;

  std::filesystem::path path_;
  Bytes file_;
  uint64_t data_start_ = 0;
  std::vector<Extent> extents_;
};

}  // namespace

TensorExtents read_safetensors_header(const std::filesystem::path& path) {
  return Reader(path).read();
}

StoredTensors read_safetensors(const std::filesystem::path& path) {
  Reader reader(path);
  StoredTensors tensors;
  for (const auto& [name, extent] : reader.read()) {
    const Bytes data = reader.file().slice(extent.offset, extent.bytes());
    const bool aligned = extent.offset % dtype_size(extent.dtype) == 0;
    tensors[name] = {extent.dtype, extent.shape,
                     aligned ? data : Bytes::copy_of(data.data(), data.size())};
  }
  return tensors;
}

std::string lay_out_safetensors(TensorExtents& tensors,
                                const std::map<std::string, std::string>& metadata) {
  // With the widest types first, every tensor is aligned.
  std::vector<TensorExtents::value_type*> order;
  order.reserve(tensors.size());
  for (auto& entry : tensors) order.push_back(&entry);
  std::stable_sort(order.begin(), order.end(), [](const auto* a, const auto* b) {
    return dtype_size(a->second.dtype) > dtype_size(b->second.dtype);
  });

  nlohmann::json table = {{kMetadata, metadata}};
  table[kMetadata]["format"] = "pt";
  uint64_t offset = 0;
  for (auto* entry : order) {
    auto& [name, tensor] = *entry;
    if (static_cast<size_t>(tensor.dtype) >= kDTypeNames.size()) {
      throw DataError(fmt::format("safetensors cannot hold {}, which is {}.", quote(name),
                                  dtype_name(tensor.dtype)));
    }
    if (name == kMetadata || !is_utf8(name)) {
      throw DataError(fmt::format("safetensors cannot hold a tensor named {}.", quote(name)));
    }
    table[name] = {{"dtype", kDTypeNames.at(static_cast<size_t>(tensor.dtype))},
                   {"shape", tensor.shape},
                   {"data_offsets", {offset, offset + tensor.bytes()}}};
    tensor.offset = offset;
    offset += tensor.bytes();
  }
  std::string header = std::string(kLengthBytes, '\0') + table.dump();
  header.resize(round_up(header.size(), kLengthBytes), ' ');
  const uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  for (auto* entry : order) entry->second.offset += header.size();
  return header;
}

void write_safetensors(const std::filesystem::path& path, const StoredTensors& tensors) {
  TensorExtents extents;
  for (const auto& [name, tensor] : tensors) extents[name] = {tensor.dtype, tensor.shape};
  const std::string header = lay_out_safetensors(extents);
  const FileReplacement file(path);
  file.write(0, header);
  for (const auto& [name, tensor] : tensors) {
    file.write(extents[name].offset, {tensor.data.at<char>(), tensor.data.size()});
  }
  file.commit();
}

}  // namespace shardstep
