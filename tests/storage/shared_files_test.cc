#include "storage/transfer/shared_files.h"

#include <fstream>

#include <gmock/gmock.h>

#include "tests/storage/sample.h"

namespace shardstep {
namespace {

class Shared : public InScratchFolder {
 protected:
  Shared() {
    Sample::make(1).save(folders);
    std::ofstream(folders[0].path() / "notes") << "private";
    std::ofstream(root() / "server-0" / "server.json") << "private";
  }

  const std::vector<JobFolder> folders = folders_in(root(), 1);
  const std::string job = folders[0].path().filename();
  const SharedFiles files{root() / "server-0", nullptr};
};

TEST_F(Shared, APartIsReadInPiecesUpToItsEnd) {
  EXPECT_THAT(files.list({}).names, ::testing::ElementsAre(job));
  const msg::Files listed = files.list({.folder = job});
  ASSERT_THAT(listed.names,
              ::testing::ElementsAre(::testing::EndsWith(".sst"), ::testing::EndsWith(".done")));
  msg::ReadFile request{.folder = job, .name = listed.names[0], .size = 100};
  EXPECT_EQ(files.read(request).value_or(Bytes()).size(), 100);
  request.offset = listed.sizes[0] - 7;
  EXPECT_EQ(files.read(request).value_or(Bytes()).size(), 7);
  request.size = limits::kReadBytes + 1;
  EXPECT_THROW(files.read(request), ProtocolError);
}

TEST_F(Shared, NothingElseInTheFolderCanBeRead) {
  for (const std::string& folder : {job, job + "/../..", std::string(".."), root().string()}) {
    for (const char* name : {"notes", "server.json", "../../server.json", "server-0/server.json"})
      EXPECT_FALSE(files.read({.folder = folder, .name = name, .size = 7})) << folder << name;
    EXPECT_EQ(files.list({.folder = folder}).names.empty(), folder != job);
  }
}

}  // namespace
}  // namespace shardstep
