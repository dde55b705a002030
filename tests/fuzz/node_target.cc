// The servers' state machines. An input is a byte that picks an honest conversation, and then any
// number of Edits to it.

#include "tests/fuzz/node_target.h"

#include <cmath>
#include <cstring>

#include "storage/checkpoint/job_folder.h"
#include "tests/fuzz/fields.h"
#include "tests/fuzz/target.h"

namespace shardstep::fuzz {
namespace {

constexpr size_t kMostEdits = 12;

struct Edit {
  uint8_t action;
  /// These two pick a packet. From kEvery on, `nth` picks all of that type.
  uint8_t type;
  uint8_t nth;
  /// For the action to use.
  std::array<uint8_t, 3> detail;
  Change change;
};

constexpr uint8_t kEvery = 208;

using Act = bool (*)(Rig&, Packet&, const Edit&, const Conversation&);

const std::vector<Packet>& packets_of(const Conversation& conversation, uint8_t type) {
  const auto& all = conversation.packets;
  return std::next(all.begin(), static_cast<int64_t>(type % all.size()))->second;
}

/// That of `packet`, another that the conversation has, or a stranger's.
End some_end(const Packet& packet, uint8_t choice) {
  if (choice < 128) return packet.end;
  const Peer near = packet.end.peer + choice % 9 - 4;
  // No connection has the number of a server's own coordinator or shard.
  if (choice < 192 && !is_local(near)) return {packet.end.server, near};
  return {choice % Rig::kServers, 1000U + choice % 3};
}

// ---- Changes to the packet ----

bool change_one_field(Rig&, Packet& packet, const Edit& edit, const Conversation&) {
  packet.header = with_change(packet.header, edit.change);
  return true;
}

bool change_payload(Rig&, Packet& packet, const Edit& edit, const Conversation&) {
  const auto [how, place, number] = edit.detail;
  std::string bytes(packet.payload.at<char>(), packet.payload.size());
  const auto overwrite = [&](auto value, size_t first, size_t count) {
    for (size_t i = first; i < first + count && (i + 1) * sizeof value <= bytes.size(); ++i) {
      std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
    }
  };
  constexpr std::array kFloats = {NAN, INFINITY, 3e38F, -3e38F, 1e-44F, 0.0F};
  constexpr std::array<int64_t, 8> kRowIds = {INT64_MIN, -1, 0, 3, 4, 6, 7, INT64_MAX};
  if (how % 4 == 0) bytes.resize(number < 128 ? place : bytes.size() + number % 32);
  if (how % 4 == 1) bytes.resize(bytes.size() - std::min<size_t>(bytes.size(), 1U << number % 6U));
  if (how % 4 == 2) overwrite(kFloats[number % kFloats.size()], place % 16, bytes.size());
  if (how % 4 == 3) overwrite(kRowIds[number % kRowIds.size()], place % 4, 1);
  packet.payload = Bytes::copy_of(bytes.data(), bytes.size());
  return true;
}

bool change_epoch(Rig&, Packet& packet, const Edit& edit, const Conversation&) {
  packet.header = with_epoch(packet.header, edit.detail[0] % 5 + edit.detail[1] / 224 * 1000);
  return true;
}

bool misroute(Rig&, Packet& packet, const Edit& edit, const Conversation&) {
  packet.end = some_end(packet, edit.detail[0] | 128U);
  return true;
}

bool drop(Rig&, Packet&, const Edit&, const Conversation&) { return false; }

// ---- Packets that come before it ----

void send_extra(Rig& rig, Packet extra, const Edit& edit) {
  if (edit.change.how < 128) extra.header = with_change(extra.header, edit.change);
  rig.deliver(extra);
}

bool repeat(Rig& rig, Packet& packet, const Edit& edit, const Conversation&) {
  Packet copy = packet;
  copy.end = some_end(packet, edit.detail[0]);
  send_extra(rig, copy, edit);
  return true;
}

bool out_of_order(Rig& rig, Packet& packet, const Edit& edit, const Conversation& conversation) {
  const std::vector<Packet>& others = packets_of(conversation, edit.detail[0]);
  Packet other = others[edit.detail[1] % others.size()];
  if (edit.detail[2] % 2 == 0) other.end = some_end(packet, edit.detail[2]);
  send_extra(rig, other, edit);
  return true;
}

bool invent(Rig& rig, Packet& packet, const Edit& edit, const Conversation&) {
  Packet invented = packet;
  invented.end = some_end(packet, edit.detail[1]);
  invented.header = with_type(packet.header, body_type(edit.detail[0]));
  send_extra(rig, invented, edit);
  return true;
}

bool garble(Rig& rig, Packet& packet, const Edit& edit, const Conversation&) {
  Packet cut = packet;
  cut.header = Bytes::copy_of(packet.header.data(), edit.detail[0] % packet.header.size());
  rig.deliver(cut);
  return true;
}

// ---- Events that come before it ----

bool hang_up(Rig& rig, Packet& packet, const Edit& edit, const Conversation&) {
  rig.hang_up(some_end(packet, edit.detail[0]));
  return true;
}

bool let_time_pass(Rig& rig, Packet&, const Edit& edit, const Conversation&) {
  for (int ticks = 0; ticks <= edit.detail[1] % 3; ++ticks) {
    rig.wait(std::chrono::milliseconds(edit.detail[0] * edit.detail[0]));
  }
  return true;
}

bool hold_back(Rig& rig, Packet&, const Edit& edit, const Conversation&) {
  rig.hold(edit.detail[0] % Rig::kServers, static_cast<Rig::Queue>(edit.detail[1] % Rig::kQueues),
           1 + edit.detail[2] % 32);
  return true;
}

void empty_newest_part(sim::Disk& disk) {
  const JobFolder folder(Rig::kDataDir, "job", disk.env());
  const auto parts = folder.list().parts;
  if (parts.empty()) return;
  std::unique_ptr<rocksdb::WritableFile> file;
  disk.env()
      ->NewWritableFile(folder.part_path(parts[0].name, parts[0].shard), &file, {})
      .PermitUncheckedError();
}

bool upset_server(Rig& rig, Packet& packet, const Edit& edit, const Conversation&) {
  const uint32_t server = edit.detail[0] % Rig::kServers;
  const int what = edit.detail[1] % 7;
  if (what == 0) rig.restart(server);
  if (what == 1) rig.shut_down(server);
  if (what == 2) rig.save_all(server);
  if (what == 3) rig.disk(server).set_full(edit.detail[2] < 192);
  if (what == 4) empty_newest_part(rig.disk(server));
  if (what == 5) rig.deliver({{server, 1000}, Message({}, msg::DeleteJob{.name = "job"})});
  if (what == 6) rig.deliver({packet.end, Message({}, msg::ListJobs{})});
  return true;
}

// ---- From bytes to meddlings ----

constexpr std::array<Act, 20> kActs = {change_one_field, change_one_field, change_one_field,
                                       change_one_field, change_one_field, change_payload,
                                       change_epoch,     misroute,         drop,
                                       repeat,           out_of_order,     out_of_order,
                                       invent,           invent,           garble,
                                       hang_up,          let_time_pass,    hold_back,
                                       hold_back,        upset_server};

/// Workers that agree on a strange job get further than one that differs from the rest.
void change_job(const Edit& edit, const Conversation& conversation, std::vector<Meddling>& out) {
  Change change = edit.change;
  change.path[0] = 0;                            // The job is the first field of both messages.
  if (edit.detail[0] < 128) change.path[1] = 1;  // Its tensors.
  for (const wire::Body type : {wire::Body::Attach, wire::Body::Open}) {
    if (!conversation.packets.contains(type)) continue;
    const size_t first = edit.nth < kEvery ? 0 : conversation.packets.at(type).size() / 2;
    out.push_back({type, first, SIZE_MAX, [change](Rig&, Packet& packet) {
                     packet.header = with_change(packet.header, change);
                     return true;
                   }});
  }
}

void add_meddling(const Edit& edit, const Conversation& conversation, std::vector<Meddling>& out) {
  const size_t action = edit.action % (kActs.size() + 3);
  if (action >= kActs.size()) return change_job(edit, conversation, out);
  const std::vector<Packet>& packets = packets_of(conversation, edit.type);
  const size_t nth = edit.nth % packets.size();
  const bool every = edit.nth >= kEvery;
  out.push_back({packets[0].type(), every ? 0 : nth, every ? packets.size() : nth,
                 [edit, act = kActs[action], &conversation](Rig& rig, Packet& packet) {
                   return act(rig, packet, edit, conversation);
                 }});
}

bool run_node(std::string_view input) {
  if (input.empty()) return false;
  const Conversation& conversation =
      conversations()[static_cast<uint8_t>(input[0]) % conversations().size()];
  std::vector<Meddling> meddlings;
  for (input = input.substr(1, kMostEdits * sizeof(Edit)); input.size() >= sizeof(Edit);
       input.remove_prefix(sizeof(Edit))) {
    Edit edit{};
    std::memcpy(&edit, input.data(), sizeof edit);
    add_meddling(edit, conversation, meddlings);
  }
  return play(conversation, meddlings).find("refused") == std::string::npos;
}

std::vector<std::string> node_seeds() {
  std::vector<std::string> seeds;
  seeds.reserve(conversations().size());
  for (size_t i = 0; i < conversations().size(); ++i) seeds.emplace_back(1, static_cast<char>(i));
  return seeds;
}

void mutate_edits(std::string& input, Random& random) {
  const size_t edits = input.empty() ? 0 : (input.size() - 1) / sizeof(Edit);
  input.resize(1 + edits * sizeof(Edit));
  if (edits > 0 && random() % 2 == 0) {
    input[random() % input.size()] = static_cast<char>(random());
    return;
  }
  if (random() % 6 < edits) input.erase(1 + random() % edits * sizeof(Edit), sizeof(Edit));
  std::string added(sizeof(Edit), '\0');
  for (char& byte : added) byte = static_cast<char>(random());
  // Often it goes for the same packet as the edit before it.
  if (input.size() > 1 && random() % 3 == 0) {
    added.replace(offsetof(Edit, type), 2, input, input.size() - sizeof(Edit) + 1, 2);
  }
  input += added;
}

}  // namespace

std::string play(const Conversation& conversation, const std::vector<Meddling>& meddlings) {
  Rig rig;
  std::map<wire::Body, size_t> seen;
  rig.relay = [&](Packet packet) {
    const wire::Body type = packet.type();
    const size_t nth = seen[type]++;
    for (const Meddling& each : meddlings) {
      const bool applies = each.type == type && nth >= each.first && nth <= each.last;
      if (applies && !each.act(rig, packet)) return;
    }
    rig.deliver(packet);
  };
  for (const Conversation::Event& event : conversation.events) {
    if (const auto* packet = std::get_if<Packet>(&event)) {
      rig.relay(*packet);
    } else {
      std::get<1>(event)(rig);
    }
    rig.settle();
  }
  rig.finish();
  return rig.warnings();
}

const Target kNode = {"node", run_node, node_seeds, mutate_edits};

}  // namespace shardstep::fuzz
