#include "common/wire/message.h"

#include "common/base/text.h"
#include "tests/support.h"

namespace shardstep {
namespace {

Bytes finish(flatbuffers::FlatBufferBuilder& builder, uint32_t version, wire::Body type,
             flatbuffers::Offset<void> body) {
  FinishEnvelopeBuffer(builder, CreateEnvelope(builder, version, 0, type, body));
  return Bytes::copy_of(builder.GetBufferPointer(), builder.GetSize());
}

TEST(Message, KeepsItsEpochAttemptAndRevision) {
  const msg::Push push{.round = 3, .attempt = 4, .revision = 5, .chunk = 6};
  Message decoded = Message::decode(Message(Epoch{2}, push).encode_header(), {});
  EXPECT_EQ(decoded.epoch(), Epoch{2});
  EXPECT_EQ(*decoded.as<msg::Push>(), push);
  EXPECT_EQ(decoded.as<msg::Data>(), nullptr);
}

TEST(Message, OfAnotherVersionOrAnUnknownTypeIsRefused) {
  flatbuffers::FlatBufferBuilder builder;
  const Bytes newer = finish(builder, 99, wire::Body::Hello, wire::CreateHello(builder).Union());
  EXPECT_ERROR(Message::decode(newer, {}), ProtocolError, "version 99");
  builder.Clear();
  const Bytes unknown =
      finish(builder, kWireVersion, wire::Body{200}, wire::CreateHello(builder).Union());
  EXPECT_ERROR(Message::decode(unknown, {}), ProtocolError, "unknown type");
}

TEST(Message, ThatWouldUnpackToFarMoreThanItsSizeIsRefused) {
  flatbuffers::FlatBufferBuilder builder;
  const auto tensor =
      wire::CreateTensorSpec(builder, builder.CreateString(std::string(10'000, 'x')));
  const auto spec = CreateJobSpec(builder, 0, builder.CreateVector(std::vector(1000, tensor)));
  const Bytes header =
      finish(builder, kWireVersion, wire::Body::Attach, CreateAttach(builder, spec).Union());
  EXPECT_ERROR(Message::decode(header, {}), ProtocolError, "more than it holds");
}

TEST(JobSpec, WithImpossibleValuesIsRefusedByName) {
  const auto with = [](auto change) {
    JobSpec spec = make_spec({1, 2}, 1, 1);
    validate(spec);
    change(spec);
    validate(spec);
  };
  EXPECT_ERROR(with([](JobSpec& s) { s.tensors[1].shape = {-1}; }), UsageError, "\"t1\"");
  EXPECT_ERROR(with([](JobSpec& s) { s.tensors[1].shape.assign(4, 1L << 32U); }), UsageError,
               "shape");
  EXPECT_ERROR(with([](JobSpec& s) { s.tensors[1].name = "t0"; }), UsageError, "two tensors");
  EXPECT_ERROR(with([](JobSpec& s) { s.world_size = 0; }), UsageError, "world size");
  EXPECT_ERROR(with([](JobSpec& s) { s.chunk_bytes = 0; }), UsageError, "chunk size");
}

TEST(Printable, EscapesControlCodesAndKeepsOtherText) {
  EXPECT_EQ(printable("gewicht-\xc3\xa4\xe9\x87\x8d"), "gewicht-\xc3\xa4\xe9\x87\x8d");
  EXPECT_EQ(printable("a\x1b[0m\n\xc2\x9b\xff\xe9"), "a\\x1b[0m\\x0a\\xc2\\x9b\\xff\\xe9");
}

TEST(BytePool, GivesOutTheBlockReleasedLastAndNoneThatIsInUse) {
  const BytePool pool;
  Bytes first = pool.take(1000);
  const std::byte* address = first.data();
  Bytes share = std::exchange(first, {}).slice(10, 10);
  EXPECT_NE(pool.take(1000).data(), address);
  share = {};
  EXPECT_EQ(pool.take(1000).data(), address);
}

}  // namespace
}  // namespace shardstep
