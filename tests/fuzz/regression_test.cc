// A case for each fault that the fuzz targets have shown, and proof that the Rig sees faults.

#include "tests/fuzz/files_target.h"
#include "tests/fuzz/node_target.h"
#include "tests/fuzz/target.h"
#include "tests/support.h"

namespace shardstep::fuzz {
namespace {

using ::testing::HasSubstr;

std::string replaced(std::string text, const std::string& old_part, const std::string& new_part) {
  return text.replace(text.find(old_part), old_part.size(), new_part);
}

std::string file_of(FileKind kind, const std::string& file) {
  return static_cast<char>(kind) + file;
}

/// Edits every message of a type.
template <typename Body>
Meddling editing(const std::function<void(Body&)>& edit) {
  return {.type = wire::BodyUnionTraits<Body>::enum_value, .act = [edit](Rig&, Packet& packet) {
            Message message = packet.decode();
            edit(*message.as<Body>());
            packet = Packet(packet.end, message);
            return true;
          }};
}

std::vector<Meddling> editing_the_job(const std::function<void(JobSpec&)>& edit) {
  return {editing<msg::Attach>([edit](msg::Attach& request) { edit(*request.spec); }),
          editing<msg::Open>([edit](msg::Open& request) { edit(*request.spec); })};
}

TEST(FuzzRig, ItsConversationsGoThroughEveryPartOfTheProtocol) {
  std::set<wire::Body> seen;
  for (const Conversation& conversation : conversations()) {
    for (const auto& [type, packets] : conversation.packets) seen.insert(type);
  }
  using enum wire::Body;
  EXPECT_THAT(seen, ::testing::IsSupersetOf(
                        {Commit,   Report,  Checkpoint,    Request,  NextTurn, Apply,
                         PushRows, Lookup,  Fetch,         Norm,     Load,     Misplaced,
                         Move,     Seal,    Save,          Mark,     Halt,     WorkerLost,
                         Reduce,   Abstain, SnapshotChunk, StateRun, Snapshot, AdoptSnapshot}));
  EXPECT_THAT(seen, ::testing::IsSupersetOf({Poll, Polled, Claim, Claimed, Begin, Describe, Follow,
                                             Summed, Replicate, Replicated, Seed, WritePart,
                                             Written, Hold, Amend}));
}

TEST(FuzzRig, SeesHarmToAnHonestJob) {
  Rig rig;
  rig.hang_up({0, Rig::kHonestPeer});
  EXPECT_ERROR(rig.finish(), std::logic_error, "an honest job was harmed");
}

TEST(FuzzFindings, NumbersInFilesMustBeWholeAndInRange) {
  for (const std::string number : {"1e300", "1.5"}) {
    EXPECT_FALSE(kFiles.run(replaced(records_of_a_job(), "[2,3]", "[" + number + ",3]")));
    EXPECT_FALSE(kFiles.run(file_of(
        FileKind::kServerJson, R"({"server_id": "0123456789abcdef", "format": )" + number + "}")));
    EXPECT_FALSE(kFiles.run(file_of(
        FileKind::kSafetensorsTable,
        R"({"a":{"dtype":"U8","data_offsets":[0,1],"shape":[)" + number + "]}}" + '\0' + "x")));
  }
}

TEST(FuzzFindings, AVectorOfWideNumbersMustBeAligned) {
  // From four bytes further on, the first number's low half is read as the length.
  const Bytes header = Message({}, msg::PartialNorm{.digits = {1, 0}}).encode_header();
  const auto* body = wire::GetEnvelope(header.data())->body_as_PartialNorm();
  const auto* table = static_cast<const flatbuffers::Table*>(static_cast<const void*>(body));
  const uint8_t* offset = table->GetAddressOf(wire::PartialNorm::VT_DIGITS);
  *header.at<uint32_t>(offset - header.at<uint8_t>()) += 4;
  EXPECT_ERROR(Message::decode(header, {}), ProtocolError, "misaligned");
}

TEST(FuzzFindings, APartWithAShortIndexIsDamaged) {
  EXPECT_FALSE(kFiles.run(replaced(records_of_a_job(), "[1,0,1,1]", "[1]")));
}

TEST(FuzzFindings, AnImportWithOtherKindsOfTensorIsDamaged) {
  EXPECT_FALSE(kFiles.run(replaced(records_of_an_import(), "Buffer", "Local")));
}

TEST(FuzzFindings, EvenADenseTensorMustNameAKnownRowOptimizer) {
  const auto unknown = editing_the_job(
      [](JobSpec& spec) { spec.tensors[0].row_optimizer = static_cast<OptimizerKind>(200); });
  EXPECT_THAT(play(conversations()[kAsync], unknown), HasSubstr("has an unknown optimizer"));
}

TEST(FuzzFindings, AVastSparseTensorIsRefusedBeforeAnyoneReadsIt) {
  const auto vast = editing_the_job([](JobSpec& spec) {
    for (TensorSpec& tensor : spec.tensors) {
      if (tensor.kind == TensorKind::Sparse) tensor.shape[0] = int64_t{1} << 24U;
    }
  });
  EXPECT_THAT(play(conversations()[kAsync], vast), HasSubstr("raise its --memory"));
}

}  // namespace
}  // namespace shardstep::fuzz
