#include <fstream>

#include <rocksdb/iterator.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include "storage/checkpoint/part_format.h"
#include "storage/checkpoint/reshard.h"
#include "storage/checkpoint/verify.h"
#include "storage/files/files.h"
#include "tests/storage/sample.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using Entries = std::vector<std::pair<std::string, std::string>>;

class Damaged : public InScratchFolder {
 protected:
  fs::path save(const Sample& sample, uint32_t shards) {
    sample.save(folders_in(root(), shards));
    return part(shards - 1);
  }

  StoredCheckpoint stored() const { return job_in(root()).checkpoints.at(0); }

  fs::path part(uint32_t shard) const {
    return stored().parts.at(shard).folder.part_path(stored().name, shard);
  }

  static bool is_refused(const StoredCheckpoint& checkpoint, const Sample& sample) {
    try {
      EXPECT_TRUE(Sample::read(checkpoint) == sample);
      return false;
    } catch (const DamageError& error) {
      EXPECT_THAT(error.what(), HasSubstr("shard-0-of-1.sst"));
    } catch (const DataError& error) {
      ADD_FAILURE() << "damage passed for something else: " << error.what();
    }
    return true;
  }
};

/// A table file whose own checksums are all right.
void write_table(const fs::path& path, const Entries& entries) {
  rocksdb::SstFileWriter writer({}, table_options(*rocksdb::Env::Default()));
  ASSERT_TRUE(writer.Open(path).ok());
  for (const auto& [key, value] : entries) ASSERT_TRUE(writer.Put(key, value).ok());
  ASSERT_TRUE(writer.Finish().ok());
}

Entries read_table(const fs::path& path) {
  rocksdb::SstFileReader reader(table_options(*rocksdb::Env::Default()));
  EXPECT_TRUE(reader.Open(path).ok());
  const std::unique_ptr<rocksdb::Iterator> entry(reader.NewIterator({}));
  Entries entries;
  for (entry->SeekToFirst(); entry->Valid(); entry->Next()) {
    entries.emplace_back(entry->key().ToString(), entry->value().ToString());
  }
  return entries;
}

TEST_F(Damaged, EveryFlippedBitIsReportedOrChangesNothing) {
  const Sample sample = Sample::make(1, 3);
  const fs::path path = save(sample, 1);
  const StoredCheckpoint checkpoint = stored();
  const Bytes mapped = map_file(path);
  const std::string bytes(mapped.at<char>(), mapped.size());
  std::fstream file(path);
  size_t refused = 0;
  for (size_t bit = 0; bit < bytes.size() * 8; ++bit) {
    SCOPED_TRACE(bit);
    file.seekp(bit / 8).put(static_cast<char>(bytes[bit / 8] ^ 1U << bit % 8)).flush();
    refused += is_refused(checkpoint, sample) ? 1 : 0;
    file.seekp(bit / 8).put(bytes[bit / 8]).flush();
  }
  // Only padding and the like can change unnoticed.
  EXPECT_GT(refused, (bytes.size() - 64) * 8);
  EXPECT_FALSE(is_refused(checkpoint, sample));
}

TEST_F(Damaged, EveryCutIsReported) {
  const Sample sample = Sample::make(1, 3);
  const fs::path path = save(sample, 1);
  const StoredCheckpoint checkpoint = stored();
  for (uint64_t size = file_size(path); size-- > 0;) {
    resize_file(path, size);
    ASSERT_TRUE(is_refused(checkpoint, sample)) << size;
  }
}

TEST_F(Damaged, AChangedOrLostValueIsReportedEvenIfRocksDbSeesNothing) {
  const Sample sample = Sample::make(1, 300'000);
  const fs::path path = save(sample, 1);
  const Entries entries = read_table(path);
  write_table(path, entries);
  ASSERT_FALSE(is_refused(stored(), sample));
  for (size_t i = 0; i < entries.size(); ++i) {
    Entries changed = entries;
    changed[i].second.back() ^= 1;
    write_table(path, changed);
    EXPECT_TRUE(is_refused(stored(), sample)) << i;
    changed.erase(changed.begin() + i);
    write_table(path, changed);
    EXPECT_TRUE(is_refused(stored(), sample)) << i;
  }
}

TEST_F(Damaged, VerifyingNamesEachShardAndTensor) {
  const Sample sample = Sample::make(1, 3 * 4096);
  save(sample, 3);
  EXPECT_TRUE(find_faults(stored()).empty());
  flip_bit_in(part(0), sample.arrays.at({2, kWeights}));
  flip_bit_in(part(2), sample.arrays.at({0, 1}).substr(2 * 4096 * sizeof(float), 16));
  EXPECT_THAT(
      find_faults(stored()),
      ElementsAre(
          FieldsAre(0, "count", HasSubstr("in tensor \"count\": a checksum"), false, false),
          FieldsAre(2, "weight", HasSubstr("in exp_avg_sq of tensor \"weight\""), false, false)));
}

TEST_F(Damaged, PartsThatDoNotAddUpAreReported) {
  Sample sample = Sample::make(1, 2 * 4096);
  sample.rows.erase({5, 4});
  save(sample, 2);
  EXPECT_THAT(find_faults(stored()).at(0).text, HasSubstr("4 of the 5 rows of tensor \"sparse\""));
  sample.arrays[{0, 0}].resize(4096 * sizeof(float));
  save(sample, 2);
  EXPECT_THAT(find_faults(stored()).at(0).text, HasSubstr("elements 4096 to 8191 of tensor"));
}

TEST_F(Damaged, ANewerFormatIsRefusedByName) {
  const std::string header = R"({"format": 9, "job": "of another shape"})";
  write_table(save(Sample::make(1), 1), {{std::string(Key({}, header, 0).bytes()), header}});
  const char* phrase = "has format 9, and this release reads up to 4";
  EXPECT_ERROR(CheckpointReader{stored()}, NewerFormatError, phrase);
  EXPECT_ERROR(reshard_for_run(root(), "job", 2, [](const auto&) {}), NewerFormatError, phrase);
}

TEST_F(Damaged, AMissingShardIsRefusedByName) {
  save(Sample::make(1), 3);
  fs::remove_all(root() / "server-1");
  EXPECT_EQ(stored().status, StoredCheckpoint::Status::kMissingShards);
  EXPECT_ERROR(CheckpointReader{stored()}, DataError,
               "of job \"job\" at step 100 lacks shard 1 of 3");
}

TEST_F(Damaged, AFolderOfAnotherJobIsRefusedByName) {
  const fs::path path = save(Sample::make(1), 2);
  Sample namesake = Sample::make(1);
  namesake.header.job_id = 5;
  namesake.write_part(folders_in(root(), 2)[1], 1, 2);
  EXPECT_ERROR(CheckpointReader{stored()}, DataError, path.string() + "\" is from another job");

  const JobFolder other(root() / "elsewhere", "other");
  Sample::make(1, 4096, "other").write_part(other, 1, 2);
  fs::rename(other.part_path(stored().name, 1), path);
  EXPECT_ERROR(CheckpointReader{stored()}, DataError, "belongs to job \"other\"");
}

TEST_F(Damaged, ARenamedPartIsRefused) {
  const fs::path path = save(Sample::make(1), 2);
  fs::copy_file(part(0), path, fs::copy_options::overwrite_existing);
  EXPECT_ERROR(CheckpointReader{stored()}, DataError,
               "written as 00000001-step-100.shard-0-of-2.sst");
}

}  // namespace
}  // namespace shardstep
