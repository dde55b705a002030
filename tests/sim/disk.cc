#include "tests/sim/disk.h"

#include <algorithm>
#include <set>

#include <rocksdb/file_system.h>

namespace shardstep::sim {

using rocksdb::IOStatus;
using Debug = rocksdb::IODebugContext*;
using Io = const rocksdb::IOOptions&;
using Path = const std::string&;

class Disk::Files : public rocksdb::FileSystemWrapper {
 public:
  struct File {
    std::string bytes;
    size_t synced = 0;
  };
  using Names = std::map<std::string, std::shared_ptr<File>>;

  explicit Files(bool lies) : FileSystemWrapper(FileSystem::Default()), lies_(lies) {}
  const char* Name() const override { return "SimulatedDisk"; }

  IOStatus NewWritableFile(Path path, const rocksdb::FileOptions&,
                           std::unique_ptr<rocksdb::FSWritableFile>* out, Debug) override {
    return change(
        [&] { *out = std::make_unique<Writer>(*this, names[path] = std::make_shared<File>()); });
  }
  IOStatus NewRandomAccessFile(Path path, const rocksdb::FileOptions&,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* out, Debug) override {
    if (read_fails()) return IOStatus::IOError("Too many open files");
    if (!names.contains(path)) return IOStatus::PathNotFound(path);
    *out = std::make_unique<Reader>(*this, names[path]);
    return IOStatus::OK();
  }
  IOStatus NewDirectory(Path path, Io, std::unique_ptr<rocksdb::FSDirectory>* out, Debug) override {
    *out = std::make_unique<Folder>(*this, path + "/");
    return IOStatus::OK();
  }
  IOStatus GetChildren(Path path, Io, std::vector<std::string>* out, Debug) override {
    if (read_fails()) return IOStatus::IOError("Too many open files");
    out->clear();
    for (const auto& [name, file] : names) {
      if (!name.starts_with(path + "/")) continue;
      const size_t first = path.size() + 1;
      const std::string child = name.substr(first, name.find('/', first) - first);
      if (out->empty() || out->back() != child) out->push_back(child);
    }
    return IOStatus::OK();
  }
  IOStatus GetFileSize(Path path, Io, uint64_t* size, Debug) override {
    if (read_fails()) return IOStatus::IOError("Permission denied");
    if (!names.contains(path)) return IOStatus::PathNotFound(path);
    *size = names[path]->bytes.size();
    return IOStatus::OK();
  }
  // Folders always exist. tests/storage covers losing them.
  IOStatus FileExists(Path, Io, Debug) override { return IOStatus::OK(); }
  IOStatus CreateDirIfMissing(Path, Io, Debug) override { return IOStatus::OK(); }
  IOStatus DeleteDir(Path, Io, Debug) override { return IOStatus::OK(); }
  IOStatus DeleteFile(Path path, Io, Debug) override {
    return change([&] { names.erase(path); });
  }
  IOStatus RenameFile(Path from, Path to, Io, Debug) override {
    return change([&] {
      for (const auto& [name, file] : Names(names)) {
        if (name != from && !name.starts_with(from + "/")) continue;
        names.erase(name);
        names[to + name.substr(from.size())] = file;
      }
    });
  }

  Names names;
  Names synced_names;
  uint64_t changes_left = UINT64_MAX;
  bool full = false;
  std::function<bool()> read_fails = [] { return false; };
  bool fails_as_zeros = false;

 private:
  struct Writer : rocksdb::FSWritableFile {
    Writer(Files& owner, std::shared_ptr<File> own) : files(owner), file(std::move(own)) {}
    IOStatus Append(const rocksdb::Slice& data, Io, Debug) override {
      if (files.full) return IOStatus::NoSpace("No space left on device");
      return files.change([&] { file->bytes += data.ToStringView(); });
    }
    IOStatus Append(const rocksdb::Slice& data, Io io, const rocksdb::DataVerificationInfo&,
                    Debug debug) override {
      return Append(data, io, debug);
    }
    IOStatus Sync(Io, Debug) override {
      return files.change([&] { file->synced = files.lies_ ? 0 : file->bytes.size(); });
    }
    IOStatus Flush(Io, Debug) override { return IOStatus::OK(); }
    IOStatus Close(Io, Debug) override { return IOStatus::OK(); }
    uint64_t GetFileSize(Io, Debug) override { return file->bytes.size(); }
    Files& files;
    std::shared_ptr<File> file;
  };

  struct Reader : rocksdb::FSRandomAccessFile {
    Reader(Files& owner, std::shared_ptr<File> own) : files(owner), file(std::move(own)) {}
    IOStatus Read(uint64_t offset, size_t size, Io, rocksdb::Slice* out, char* scratch,
                  Debug) const override {
      *out = {scratch,
              file->bytes.copy(scratch, size, std::min<size_t>(offset, file->bytes.size()))};
      if (!files.read_fails()) return IOStatus::OK();
      std::fill_n(scratch, size, 0);
      return files.fails_as_zeros ? IOStatus::OK() : IOStatus::IOError("Input/output error");
    }
    Files& files;
    std::shared_ptr<File> file;
  };

  struct Folder : rocksdb::FSDirectory {
    Folder(Files& owner, std::string path) : files(owner), prefix(std::move(path)) {}
    IOStatus Fsync(Io, Debug) override {
      return files.change([&] {
        const auto is_here = [&](const auto& entry) {
          return entry.first.starts_with(prefix) &&
                 entry.first.find('/', prefix.size()) == std::string::npos;
        };
        if (files.lies_) return;
        std::erase_if(files.synced_names, is_here);
        std::copy_if(files.names.begin(), files.names.end(),
                     std::inserter(files.synced_names, files.synced_names.end()), is_here);
      });
    }
    IOStatus Close(Io, Debug) override { return IOStatus::OK(); }
    Files& files;
    std::string prefix;
  };

  IOStatus change(const std::function<void()>& make) {
    if (changes_left == 0) return IOStatus::IOError("the power is off");
    --changes_left;
    make();
    return IOStatus::OK();
  }

  bool lies_;
};

Disk::Disk(bool lies)
    : files_(std::make_shared<Files>(lies)), env_(rocksdb::NewCompositeEnv(files_)) {}

Disk::~Disk() = default;

void Disk::cut_power_after(uint64_t changes) { files_->changes_left = changes; }

void Disk::set_full(bool full) { files_->full = full; }

void Disk::fail_reads(std::function<bool()> fails, bool as_zeros) {
  files_->read_fails = std::move(fails);
  files_->fails_as_zeros = as_zeros;
}

bool Disk::has_part_from(int64_t step) const {
  constexpr std::string_view kBeforeStep = "-step-";
  return std::any_of(files_->names.begin(), files_->names.end(), [&](const auto& entry) {
    const std::string& name = entry.first;
    return name.ends_with(".sst") &&
           std::stoll(name.substr(name.find(kBeforeStep) + kBeforeStep.size())) >= step;
  });
}

std::set<std::string> Disk::files() const {
  std::set<std::string> all;
  for (const auto& [path, file] : files_->names) all.insert(path.substr(path.rfind('/') + 1));
  return all;
}

void Disk::wipe() {
  files_->names.clear();
  files_->synced_names.clear();
}

void Disk::crash(const std::function<bool()>& survives) {
  std::set<std::string> paths;
  for (const Files::Names* names : {&files_->names, &files_->synced_names}) {
    for (const auto& [path, file] : *names) paths.insert(path);
  }
  Files::Names left;
  for (const std::string& path : paths) {
    const auto file = (survives() ? files_->names : files_->synced_names)[path];
    if (!file) continue;
    if (!survives()) file->bytes.resize(file->synced);
    file->synced = file->bytes.size();
    left[path] = file;
  }
  files_->names = files_->synced_names = left;
  files_->changes_left = UINT64_MAX;
}

}  // namespace shardstep::sim
