#include "common/net/address.h"

#include "tests/support.h"

namespace shardstep {
namespace {

TEST(ServerList, IsReadAsPeopleTypeIt) {
  const std::vector<Address> expected = {{"node-1.lan", 7100}, {"::1", 7101}};
  for (const char* text :
       {"node-1.lan:7100,[::1]:7101", " node-1.lan:7100 , [::1]:7101 ,",
        "Node-1.LAN:7100 [::1]:7101", "node-1.lan:7100\r\n[::1]:7101\r\n",
        "TCP://node-1.lan:7100/;tcp://[::1]:7101", "\"node-1.lan:7100\",'[::1]:7101'",
        "\xef\xbb\xbfnode-1.lan:7100\t[::1]:7101"}) {
    EXPECT_EQ(parse_server_list(text), expected) << text;
  }
  EXPECT_EQ(expected[1].str(), "[::1]:7101");
}

TEST(ServerList, NamesWhatIsWrongWithIt) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {" , ", "empty"},           {"a:1,b", "\"b\" is not a server address: it has no port"},
      {"[::1]", "no port"},       {"::1:7100", "needs brackets"},
      {"a:0", "1 to 65535"},      {"a:65536", "1 to 65535"},
      {"a:71oo", "1 to 65535"},   {":7100", "no host"},
      {"*:7100", "no host"},      {"http://a:1", "only tcp://"},
      {"a:1,A:1", "a:1 twice"},   {"[a]:1", "not an IPv6 address"},
      {"a\x1b[2J:1", "a\\x1b[2J"}};
  for (const auto& test : cases)
    EXPECT_ERROR(parse_server_list(test.first), UsageError, test.second);
}

TEST(ListenAddress, IsLoopbackUnlessAHostIsGiven) {
  EXPECT_EQ(parse_listen_address("7100").str(), "127.0.0.1:7100");
  EXPECT_EQ(parse_listen_address(":0").str(), "127.0.0.1:0");
  EXPECT_EQ(parse_listen_address("*:7100").str(), "0.0.0.0:7100");
}

}  // namespace
}  // namespace shardstep
