#include "worker/core/collective/communicator.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/arithmetic.h"
#include "common/os/posix.h"
#include "worker/core/device/test_device.h"
#include "worker/core/model/job_checks.h"
#include "worker/core/tensor/bulk_copy.h"

namespace shardstep {

Communicator::Communicator(const Options& options, const std::function<void()>& check_interrupt,
                           Network& network)
    : settings_(options), spec_(describe_job(settings_, false, {}, OptimizerKind::None, {})) {
  keep_freed_memory(spec_.addresses.size() * reduce_window(spec_));
  msg::Attach request;
  if (settings_.replicas > 1 && settings_.rank == 0) {
    say("warning: replicas does not cover the backend's collectives, so the loss of a server still "
        "ends this process group.");
  }
  if ((settings_.bf16_gradients || settings_.bf16_weights) && settings_.rank == 0) {
    say("warning: the backend sends tensors in their own dtype, and takes no bf16 from wire. "
        "Register DDP's bf16_compress_hook, or use wire=\"int8\".");
  }
  request.spec = std::make_unique<JobSpec>(spec_);
  request.rank = settings_.rank;
  request.identity = network.random();
  client_ = network.connect(
      settings_, Client(std::move(request), std::make_shared<Placement>(spec_), network.now()));
  try {
    await_start(check_interrupt);
  } catch (...) {
    abort(PeerLostError(
        fmt::format("{}: rank {} was interrupted.", job_label(spec_), settings_.rank)));
    throw;
  }
}

Communicator::~Communicator() {
  abort(PeerLostError(fmt::format("{}: rank {} has left.", job_label(spec_), settings_.rank)));
  client_->join();
}

void Communicator::await_start(const std::function<void()>& check_interrupt) {
  std::optional<ClientEvent> event;
  while (!(event = client_->next(kInterruptInterval))) check_interrupt();
  if (const auto* error = std::get_if<Error>(&*event)) throw_typed(*error);
  expect(std::holds_alternative<msg::Started>(*event), "a server answered another question");
}

void Communicator::abort(const Error& why) {
  client_->post([why](Client& client, Time now) { client.abort(why, now); });
}

void Communicator::leave() {
  client_->post([](Client& client, Time now) { client.ask(msg::Leave{}, now); });
}

Communicator::Stagers* Communicator::stagers_for(int device) {
  if (device < 0 && !settings_.test_device_seed) return nullptr;
  if (const auto found = stagers_.find(device); found != stagers_.end()) return &found->second;
  const std::shared_ptr<Device> opened =
      device >= 0 ? open_cuda_device(device)
                  : std::make_shared<TestDevice>(*settings_.test_device_seed + settings_.rank);
  if (!sender_) sender_.emplace();
  Stagers stagers{opened, {opened, spec_.chunk_bytes}, {opened, spec_.chunk_bytes}};
  return &stagers_.emplace(device, std::move(stagers)).first->second;
}

// A small tensor is cut finer, so that every server's link carries a share of it both ways at once.
uint64_t Communicator::piece_bytes_for(const Collective& collective) const {
  constexpr uint64_t kPiecesPerShard = 16;
  constexpr uint64_t kSmallestWorthSending = 64U << 10U;
  const uint64_t shards = spec_.addresses.size();
  const uint64_t result = collective.bytes * collective.inputs;
  const uint64_t share =
      settings_.is_local && shards == 1 ? result : result / (kPiecesPerShard * shards);
  const uint64_t most =
      std::min<uint64_t>(spec_.chunk_bytes, std::max(share, kSmallestWorthSending));
  const uint64_t width = dtype_size(collective.header.dtype);
  return std::max<uint64_t>(most / collective.inputs / width, 1) * width;
}

void Communicator::start(Collective collective) {
  const auto call = std::make_shared<Call>();
  call->piece_bytes = piece_bytes_for(collective);
  call->pieces =
      static_cast<uint32_t>(std::max<uint64_t>(divide_up(collective.bytes, call->piece_bytes), 1));
  collective.header.wants_result = static_cast<bool>(collective.output);
  call->collective = std::move(collective);
  const TensorView& tensor =
      call->collective.input ? call->collective.input : call->collective.output;

  const std::lock_guard lock(mutex_);
  if (tensor) call->stagers = stagers_for(tensor.device);
  if (call->stagers != nullptr) call->ready = call->stagers->device->record(tensor.stream);
  calls_[{call->collective.header.group, call->collective.header.sequence}] = call;
  if (!sender_) return send(*call);
  sender_->post([this, call] {
    try {
      send(*call);
    } catch (const Error& error) {
      abort(error);
    }
  });
}

void Communicator::send(const Call& call) {
  const Collective& collective = call.collective;
  std::vector<OutgoingPiece> pieces;
  const auto post = [&] {
    client_->post([pieces = std::exchange(pieces, {})](Client& client, Time now) mutable {
      for (OutgoingPiece& piece : pieces) client.reduce(std::move(piece), now);
    });
  };
  for (uint32_t i = 0; i < call.pieces; ++i) {
    OutgoingPiece& piece = pieces.emplace_back(
        OutgoingPiece{.header = collective.header, .timeout = collective.timeout});
    const uint64_t bytes = call.bytes_in(i);
    piece.header.piece = i;
    piece.header.bytes = static_cast<uint32_t>(bytes * collective.inputs);
    piece.shard = shard_of(piece.header, spec_);
    if (!collective.input || bytes == 0) continue;
    if (const TensorView& residual = collective.residual) {
      piece.header.codec = spec_.codec;
      piece.residual = {residual.owner,
                        static_cast<std::byte*>(residual.data) + i * call.piece_bytes, bytes};
    }
    std::byte* from = static_cast<std::byte*>(collective.input.data) + i * call.piece_bytes;
    if (call.stagers == nullptr) {
      piece.payload = {collective.input.owner, from, bytes};
      continue;
    }
    piece.payload = pool_.take_rounded(bytes);
    call.stagers->reader.read(call.ready, from, piece.payload);
    post();
  }
  if (!pieces.empty()) post();
}

std::optional<Communicator::Id> Communicator::next_finished() try {
  for (;;) {
    const std::optional<ClientEvent> event = client_->next(std::chrono::hours(1));
    if (!event) continue;
    if (const auto* error = std::get_if<Error>(&*event)) throw_typed(*error);
    if (std::holds_alternative<msg::Closed>(*event)) return std::nullopt;
    const auto* piece = std::get_if<IncomingPiece>(&*event);
    expect(piece != nullptr, "a server answered another question");
    if (receive(*piece)) return Id(std::get<0>(piece->key), std::get<1>(piece->key));
  }
} catch (const Error& error) {
  abort(error);
  throw;
}

bool Communicator::receive(const IncomingPiece& piece) {
  const auto [group, sequence, index] = piece.key;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Call> call = calls_.at({group, sequence});
  const bool is_last = ++call->answered == call->pieces;
  if (is_last) calls_.erase({group, sequence});
  lock.unlock();

  const Collective& collective = call->collective;
  const uint64_t bytes = call->bytes_in(index);
  if (!collective.output || bytes == 0) return is_last;
  expect(!piece.payload.empty(), "a collective has no result");
  for (uint32_t input = 0; input < collective.inputs; ++input) {
    const Bytes from = piece.payload.slice(input * bytes, bytes);
    std::byte* to = static_cast<std::byte*>(collective.output.data) + input * collective.bytes +
                    index * call->piece_bytes;
    if (call->stagers != nullptr) {
      call->stagers->writer.write(call->ready, from, to);
    } else {
      copy_bulk(from.data(), to, bytes);
    }
  }
  return is_last;
}

}  // namespace shardstep
