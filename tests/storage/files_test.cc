#include <fstream>

#include "common/os/posix.h"
#include "storage/files/data_dir.h"
#include "storage/files/safetensors.h"
#include "tests/support.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;

class Files : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  const fs::path& folder() const { return folder_; }

  fs::path write(const std::string& name, const std::string& contents) const {
    std::ofstream(folder_ / name, std::ios::binary) << contents;
    return folder_ / name;
  }

  StoredTensors read(const std::string& table, size_t data_bytes) const {
    const std::string length =
        std::string(1, static_cast<char>(table.size())) + std::string(7, '\0');
    return read_safetensors(write("file", length + table + std::string(data_bytes, '\0')));
  }

 private:
  fs::path folder_ = fs::temp_directory_path() / ("shardstep-" + std::to_string(random_id()));
};

TEST_F(Files, ASafetensorsFileCutAnywhereIsReported) {
  const std::array<int64_t, 2> values = {5, -7};
  const fs::path path = folder() / "file";
  write_safetensors(path, {{"a", {DType::Int64, {2}, Bytes::copy_of(values.data(), 16)}},
                           {"empty", {DType::Float16, {0, 3}, {}}}});
  EXPECT_EQ(read_safetensors(path).at("a").data.at<int64_t>()[1], -7);
  for (size_t size = file_size(path); size-- > 0;) {
    resize_file(path, size);
    EXPECT_ERROR(read_safetensors(path), DataError, path.string());
  }
}

TEST_F(Files, ASafetensorsTableThatLiesIsReported) {
  const auto entry = [](const std::string& dtype, const std::string& shape, const std::string& at) {
    return R"({"a":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + at +
           "}}";
  };
  EXPECT_EQ(read(entry("F32", "[2]", "[0,8]"), 8).at("a").shape, std::vector<int64_t>{2});
  EXPECT_ERROR(read(entry("F32", "[3]", "[0,8]"), 8), DataError, "does not fit its shape");
  EXPECT_ERROR(read(entry("F32", "[-2]", "[0,8]"), 8), DataError, "does not fit its shape");
  EXPECT_ERROR(read(entry("F32", "[4611686018427387904]", "[0,0]"), 0), DataError, "does not fit");
  EXPECT_ERROR(read(entry("F32", "[1]", "[4,8]"), 8), DataError, "gap");
  EXPECT_ERROR(read(entry("F32", "[2]", "[0,8]"), 9), DataError, "after its last tensor");
  EXPECT_ERROR(read(entry("F32", "[2]", "[0]"), 8), DataError, "malformed");
  EXPECT_ERROR(read(entry("F4", "[2]", "[0,8]"), 8), DataError, "dtype \"F4\"");
}

TEST_F(Files, ADataFolderKeepsItsServerId) {
  const uint64_t id = DataDir(folder() / "a").server_id();
  EXPECT_EQ(DataDir(folder() / "a").server_id(), id);
  EXPECT_NE(DataDir(folder() / "b").server_id(), id);
}

TEST_F(Files, ADataFolderOfFormat1OpensAndADamagedOrNewerOneIsRefused) {
  write("server.json", R"({"format":1,"server_id":"00000000000000ff"})");
  EXPECT_EQ(DataDir(folder()).server_id(), 255);
  write("server.json", R"({"format":1,"server_id":"00000000000000fg"})");
  EXPECT_ERROR(DataDir{folder()}, DataError, "is damaged");
  write("server.json", R"({"format":2})");
  EXPECT_ERROR(DataDir{folder()}, DataError, "has format 2");
}

}  // namespace
}  // namespace shardstep
