#include "common/net/channel.h"

#include <sys/mman.h>
#include <unistd.h>

#include "tests/support.h"

namespace shardstep {
namespace {

constexpr size_t kBlock = size_t{64} << 10U;

class Sharing : public testing::Test {
 protected:
  Sharing() : pool(make_budget()) { EXPECT_EQ(borrower->channel(), 7); }

  std::shared_ptr<SharedBudget> make_budget() {
    auto budget = std::make_shared<SharedBudget>();
    budget->limit = 2 * kBlock;
    budget->on_shortage = [this](const std::string& text) { shortages.push_back(text); };
    return budget;
  }

  ShmListener shm_listener;
  std::shared_ptr<ShmLink> lender = ShmLink::knock(shm_listener.name(), 7);
  std::shared_ptr<ShmLink> borrower = shm_listener.accept();
  std::vector<std::string> shortages;
  BytePool pool;
};

wire::ShmRef lend(ShmLink& shm_link, const Bytes& block) {
  return shm_link.lend(block).value_or(wire::ShmRef());
}

TEST_F(Sharing, ALentBlockIsNotReusedUntilItIsReturned) {
  Bytes block = pool.take_zeroed(kBlock);
  const std::byte* place = block.data();
  *block.at<int>() = 42;
  Bytes borrowed = borrower->borrow(lend(*lender, std::exchange(block, {})));
  const Bytes other = pool.take_zeroed(kBlock);
  EXPECT_EQ(*borrowed.at<int>(), 42);
  EXPECT_THAT(borrower->take_returns(), testing::IsEmpty());

  borrowed = {};
  for (const uint64_t shm_ref : borrower->take_returns()) lender->take_back(shm_ref);
  EXPECT_EQ(pool.take(kBlock).data(), place);
}

TEST_F(Sharing, ABorrowerThatHasLeftTheJobStillHoldsTheShmLinkOpen) {
  Bytes borrowed = borrower->borrow(lend(*lender, pool.take_zeroed(kBlock)));
  borrower.reset();
  EXPECT_FALSE(lender->is_closed());
  borrowed = {};
  EXPECT_TRUE(lender->is_closed());
}

TEST_F(Sharing, NobodyElseCanWriteOrCutASegment) {
  const Bytes block = pool.take_zeroed(kBlock);
  const int fd = SharedSegment::holding(block.data())->fd();
  EXPECT_EQ(mmap(nullptr, kBlock, PROT_WRITE, MAP_SHARED, fd, 0), MAP_FAILED);
  EXPECT_EQ(write(fd, "x", 1), -1);
  EXPECT_EQ(ftruncate(fd, 0), -1);
}

TEST_F(Sharing, AShmRefMustLieInASegmentThatWasShared) {
  const wire::ShmRef shm_ref = lend(*lender, pool.take(kBlock));
  EXPECT_ERROR(borrower->borrow({2, shm_ref.segment() + 1, 0, 8}), ProtocolError, "not shared");
  EXPECT_ERROR(borrower->borrow({2, shm_ref.segment(), 8, UINT64_MAX}), ProtocolError, "outside");
  EXPECT_ERROR(borrower->borrow({2, shm_ref.segment(), 1, 8}), ProtocolError, "outside");
}

TEST_F(Sharing, BeyondItsBudgetAPoolSaysSoOnceAndGivesPrivateBlocks) {
  const std::vector<Bytes> blocks = {pool.take(kBlock), pool.take(kBlock), pool.take(kBlock),
                                     pool.take(kBlock)};
  EXPECT_TRUE(lender->lend(blocks[1]));
  EXPECT_FALSE(lender->lend(blocks[2]));
  EXPECT_THAT(shortages, testing::ElementsAre(testing::HasSubstr("the rest goes over TCP")));
}

TEST(Channel, DeliversInOrderWhicheverConnectionIsFaster) {
  Channel sender(1, nullptr);
  Channel receiver(1, nullptr);
  std::vector<Message> sent;
  for (uint32_t i = 0; i < 4; ++i) {
    EXPECT_EQ(
        sender.dispatch(sent.emplace_back(Epoch{1}, msg::Push{.chunk = i}, Bytes::allocate(8)), 3),
        i % 3);
  }
  std::vector<uint32_t> order;
  for (const size_t i : {2, 1, 0, 3}) {
    receiver.arrive(sent[i]);
    receiver.arrive(sender.probe());
    while (auto next = receiver.next()) order.push_back(next->as<msg::Push>()->chunk);
  }
  EXPECT_THAT(order, testing::ElementsAre(0, 1, 2, 3));
  EXPECT_ERROR(receiver.arrive(sent[3]), ProtocolError, "out of sequence");
}

}  // namespace
}  // namespace shardstep
