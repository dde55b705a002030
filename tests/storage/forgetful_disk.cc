#include "tests/storage/forgetful_disk.h"

#include <fstream>
#include <vector>

#include <rocksdb/file_system.h>

#include "storage/files/files.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;

struct Node;
/// In a change, null removes the name.
using Listing = std::map<std::string, std::shared_ptr<Node>>;

struct Node {
  bool is_folder = false;
  std::string bytes;
  size_t synced_bytes = 0;
  Listing entries;
  Listing synced_entries;
  /// Each happens whole or not at all, whatever becomes of the others.
  std::vector<Listing> unsynced_changes;

  void change(const Listing& changes) {
    overlay(changes, entries);
    unsynced_changes.push_back(changes);
  }

  void sync() {
    synced_bytes = bytes.size();
    synced_entries = entries;
    unsynced_changes.clear();
  }

  static void overlay(const Listing& changes, Listing& onto) {
    for (const auto& [name, node] : changes) onto[name] = node;
    std::erase_if(onto, [](const auto& entry) { return !entry.second; });
  }
};

std::shared_ptr<Node> load(const fs::path& path) {
  auto node = std::make_shared<Node>(Node{is_directory(path)});
  if (node->is_folder) {
    for (const auto& entry : fs::directory_iterator(path)) {
      node->entries[entry.path().filename()] = load(entry.path());
    }
  } else if (const Bytes bytes = map_file(path); !bytes.empty()) {
    node->bytes.assign(bytes.at<char>(), bytes.size());
  }
  node->sync();
  return node;
}

void collect(const Node& node, const fs::path& path, const std::function<bool()>& survives,
             ForgetfulDisk::Image& image) {
  if (!node.is_folder) {
    const bool whole = node.synced_bytes == node.bytes.size() || survives();
    image[path] = whole ? node.bytes : node.bytes.substr(0, node.synced_bytes);
    return;
  }
  Listing entries = node.synced_entries;
  for (const Listing& changes : node.unsynced_changes) {
    if (survives()) Node::overlay(changes, entries);
  }
  for (const auto& [name, child] : entries) collect(*child, path / name, survives, image);
}

}  // namespace

class ForgetfulDisk::Files : public rocksdb::FileSystemWrapper {
 public:
  explicit Files(const fs::path& folder)
      : FileSystemWrapper(FileSystem::Default()), root_path(folder), root(load(folder)) {}

  const char* Name() const override { return "ForgetfulDisk"; }

  IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           IODebugContext* debug) override {
    std::unique_ptr<rocksdb::FSWritableFile> real;
    IOStatus status = target()->NewWritableFile(path, options, &real, debug);
    if (!status.ok()) return status;
    const auto node = std::make_shared<Node>();
    *file = std::make_unique<File>(std::move(real), *this, path, node);
    return record(status, path, {{name_of(path), node}});
  }

  IOStatus NewDirectory(const std::string& path, const IOOptions& options,
                        std::unique_ptr<rocksdb::FSDirectory>* folder,
                        IODebugContext* debug) override {
    IOStatus status = target()->NewDirectory(path, options, folder, debug);
    if (status.ok()) *folder = std::make_unique<Folder>(std::move(*folder), *this, path);
    return status;
  }

  IOStatus CreateDirIfMissing(const std::string& path, const IOOptions& options,
                              IODebugContext* debug) override {
    IOStatus status = target()->CreateDirIfMissing(path, options, debug);
    if (status.ok()) folder_at(path);
    hook();
    return status;
  }

  IOStatus RenameFile(const std::string& from, const std::string& to, const IOOptions& options,
                      IODebugContext* debug) override {
    Node& folder = *folder_at(fs::path(from).parent_path());
    IOStatus status = target()->RenameFile(from, to, options, debug);
    if (status.ok()) {
      folder.change({{name_of(from), nullptr}, {name_of(to), folder.entries.at(name_of(from))}});
    }
    hook();
    return status;
  }

  IOStatus DeleteFile(const std::string& path, const IOOptions& options,
                      IODebugContext* debug) override {
    return record(target()->DeleteFile(path, options, debug), path, {{name_of(path), nullptr}});
  }

  IOStatus DeleteDir(const std::string& path, const IOOptions& options,
                     IODebugContext* debug) override {
    return record(target()->DeleteDir(path, options, debug), path, {{name_of(path), nullptr}});
  }

  fs::path root_path;
  std::shared_ptr<Node> root;
  std::function<void()> hook = [] {};
  std::function<bool(const fs::path&)> ignores_sync = [](const fs::path&) { return false; };
  uint64_t free_bytes = UINT64_MAX;

 private:
  class File : public rocksdb::FSWritableFileOwnerWrapper {
   public:
    File(std::unique_ptr<FSWritableFile> real, Files& files, fs::path path,
         std::shared_ptr<Node> node)
        : FSWritableFileOwnerWrapper(std::move(real)),
          files_(files),
          path_(std::move(path)),
          node_(std::move(node)) {}

    IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                    IODebugContext* debug) override {
      if (data.size() > files_.free_bytes) {
        return IOStatus::NoSpace("While appending to file: " + path_.string(),
                                 "No space left on device");
      }
      files_.free_bytes -= data.size();
      node_->bytes += data.ToStringView();
      IOStatus status = target()->Append(data, options, debug);
      files_.hook();
      return status;
    }
    IOStatus Append(const rocksdb::Slice& data, const IOOptions& options,
                    const rocksdb::DataVerificationInfo& /*unused*/,
                    IODebugContext* debug) override {
      return Append(data, options, debug);
    }
    IOStatus Sync(const IOOptions& /*unused*/, IODebugContext* /*unused*/) override {
      return files_.sync(path_, node_.get());
    }
    IOStatus Fsync(const IOOptions& options, IODebugContext* debug) override {
      return Sync(options, debug);
    }

   private:
    Files& files_;
    fs::path path_;
    std::shared_ptr<Node> node_;
  };

  class Folder : public rocksdb::FSDirectoryWrapper {
   public:
    Folder(std::unique_ptr<FSDirectory> real, Files& files, fs::path path)
        : FSDirectoryWrapper(std::move(real)), files_(files), path_(std::move(path)) {}

    IOStatus Fsync(const IOOptions& /*unused*/, IODebugContext* /*unused*/) override {
      return files_.sync(path_, files_.folder_at(path_));
    }
    IOStatus FsyncWithDirOptions(const IOOptions& options, IODebugContext* debug,
                                 const rocksdb::DirFsyncOptions& /*unused*/) override {
      return Fsync(options, debug);
    }

   private:
    Files& files_;
    fs::path path_;
  };

  static std::string name_of(const fs::path& path) { return path.filename(); }

  /// Null above the root. Takes in, as not synced, the folders that are new on the real disk.
  Node* folder_at(const fs::path& path) const {
    if (!path.native().starts_with(root_path.native())) return nullptr;
    Node* node = path == root_path ? root.get()
                                   : folder_at(path.parent_path())->entries.at(name_of(path)).get();
    for (const auto& entry : fs::directory_iterator(path)) {
      if (entry.is_directory() && !node->entries.contains(name_of(entry))) {
        node->change({{name_of(entry), std::make_shared<Node>(Node{true})}});
      }
    }
    return node;
  }

  IOStatus record(IOStatus status, const fs::path& path, const Listing& changes) const {
    if (status.ok()) folder_at(path.parent_path())->change(changes);
    hook();
    return status;
  }

  IOStatus sync(const fs::path& path, Node* node) const {
    if (node != nullptr && !ignores_sync(path)) node->sync();
    hook();
    return IOStatus::OK();
  }
};

ForgetfulDisk::ForgetfulDisk(const fs::path& root)
    : files_(std::make_shared<Files>(root)), env_(rocksdb::NewCompositeEnv(files_)) {}

ForgetfulDisk::~ForgetfulDisk() = default;

void ForgetfulDisk::after_each_operation(std::function<void()> hook) {
  files_->hook = std::move(hook);
}

void ForgetfulDisk::ignore_syncs(std::function<bool(const fs::path&)> of_path) {
  files_->ignores_sync = std::move(of_path);
}

void ForgetfulDisk::set_free_bytes(uint64_t bytes) { files_->free_bytes = bytes; }

ForgetfulDisk::Image ForgetfulDisk::crash(const std::function<bool()>& survives) const {
  Image image;
  collect(*files_->root, "", survives, image);
  return image;
}

void ForgetfulDisk::write_image(const Image& image, const fs::path& root) {
  fs::remove_all(root);
  fs::create_directories(root);
  for (const auto& [path, bytes] : image) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path, std::ios::binary) << bytes;
  }
}

}  // namespace shardstep
