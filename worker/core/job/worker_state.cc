#include "worker/core/job/worker_state.h"

#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/fragments.h"
#include "common/os/posix.h"
#include "worker/core/model/job_checks.h"

namespace shardstep {
WorkerState WorkerState::join(const Options& options, std::vector<TensorSpec> tensors,
                              OptimizerKind optimizer, ModelAdapter& model, Network& network) {
  Settings settings(options);
  try {
    return {options, settings, tensors, optimizer, model, network};
  } catch (const OtherCut& cut) {
    if (settings.chunk_bytes.value_or(cut.chunk_bytes) != cut.chunk_bytes) {
      say(fmt::format("job {} has moved while it ran, and keeps its chunk_bytes of {}.",
                      quote(settings.job), cut.chunk_bytes));
    }
    settings.chunk_bytes = cut.chunk_bytes;
    settings.cut_for = cut.cut_for;
  }
  return {options, settings, std::move(tensors), optimizer, model, network};
}

WorkerState::WorkerState(const Options& options, Settings its_settings,
                         std::vector<TensorSpec> tensors, OptimizerKind optimizer,
                         ModelAdapter& its_model, Network& network)
    : settings(std::move(its_settings)),
      registration(settings, steps),
      model(its_model),
      remotes(model, settings, options.broadcast_buffers, tensors.size()),
      spec(describe_job(settings, options.local_frozen, remotes.add_tensors(std::move(tensors)),
                        remotes.shared_optimizer(optimizer), model.groups())),
      device(device_of(model.values())),
      placement(std::make_shared<Placement>(spec)),
      to_session([this](OutgoingChunk chunk) {
        session().post([chunk = std::move(chunk)](Client& client, Time) mutable {
          client.push(std::move(chunk));
        });
      }),
      packer(make_packer(settings, device, placement)),
      state_packer(placement),
      pusher(spec, *packer, [this](OutgoingChunk chunk) { route(std::move(chunk)); }),
      guard(spec, *packer, registration),
      script(spec, model),
      loop(settings, spec, steps, script),
      rows(spec) {
  route = to_session;
  const std::vector<TensorView> all = values();
  check_no_overlap(spec, all);
  guard.claim(all, groups());
  for (size_t i = 0; i < all.size(); ++i) {
    if (spec.tensors[i].kind == TensorKind::Local)
      spec.tensors[i].hash = hash_all(packer->whole_on_host(all[i]));
  }
  // Rows come in blocks of a few MiB.
  uint64_t step_bytes = rows.nothing().empty() ? 0 : uint64_t{32} << 20U;
  for (const Chunk& chunk : placement->chunks()) step_bytes += chunk.host_seat ? 0 : chunk.bytes;
  keep_freed_memory(2 * step_bytes);

  msg::Attach request;
  request.spec = std::make_unique<JobSpec>(spec);
  request.rank = settings.rank;
  request.name = settings.worker_name;
  request.groups = spec.mode == Mode::Local ? groups().settings : script.first_groups();
  request.identity = network.random();
  sessions = std::make_unique<ReconnectingSession>(
      network, settings, std::move(request), placement,
      Session::Hooks{.check_interrupt =
                         [this] {
                           if (on_wait) on_wait();
                           model.check_interrupt();
                         },
                     .full_report = [this] { return script.full_report(groups()); },
                     .on_rows = [this](const IncomingRows& incoming) { on_rows(incoming); },
                     .settle = [this] { packer->flush(); }});
  packer->set_room([this](const Chunk& chunk) { return room_for(chunk); });
  // Sums on a host, and a reduce, need the gradient in float32 first.
  if (spec.codec == Codec::Int8 && spec.mode == Mode::Sync && !steps_on_workers(spec) &&
      session().start().progress->host_sizes.empty()) {
    packer->quantize_gradients(spec);
  }
  remotes.enlist(spec, session().admission(), session().start().origin);
}

Bytes WorkerState::room_for(const Chunk& chunk) {
  // A gradient that is to be rounded is written once more anyway.
  Bytes block = rounds_gradients(spec) || spec.mode == Mode::Local
                    ? Bytes()
                    : session().shared_block(chunk.shard, chunk.bytes);
  return block.empty() && overlaps ? copies_.take(chunk.bytes) : block;
}

// ---- Looking at the model ----

std::vector<TensorView> WorkerState::values() {
  std::vector<TensorView> all = model.values();
  all.resize(spec.tensors.size());
  for (size_t i = 0; i < all.size(); ++i) {
    const TensorSpec& tensor = spec.tensors[i];
    if (tensor.kind != TensorKind::Table && tensor.host.empty())
      check_value(tensor, all[i], device);
  }
  return all;
}

ParameterGroups WorkerState::groups() {
  if (spec.mode == Mode::Local) return {{outer_settings(spec)}, outer_group_of(spec)};
  ParameterGroups now = model.groups();
  now.of_tensor.resize(spec.tensors.size(), -1);  // Those of remote modules come with each step.
  for (const Hyperparameters& group : now.settings) {
    if (!steps_on_workers(spec)) validate(group);
  }
  for (size_t i = 0; i < spec.tensors.size(); ++i) {
    if (spec.tensors[i].kind == TensorKind::Local) now.of_tensor.at(i) = -1;
    if (now.of_tensor[i] >= 0) validate_for(spec.tensors[i], now.settings[now.of_tensor[i]]);
  }
  return now;
}

std::vector<TensorView> WorkerState::unedited_values(const ParameterGroups& now) {
  require_same_parameters();
  std::vector<TensorView> all = values();
  if (!steps_on_workers(spec)) guard.check(all, now, referee());
  return all;
}

void WorkerState::require_same_parameters() {
  const auto name = model.replaced_parameter();
  if (!name) return;
  throw UsageError(fmt::format(
      "the model's {} was replaced by another parameter after the optimizer was made. The job "
      "has only the old one, so the new one would never be trained or saved. Change the model "
      "before making the optimizer, and load weights without assign=True.",
      quote(*name)));
}

// ---- Sending ----

msg::Commit WorkerState::new_commit(Operation operation) const {
  msg::Commit commit;
  commit.operation = operation;
  commit.revisions.resize(placement->chunks().size());
  commit.present.resize(spec.tensors.size());
  return commit;
}

void WorkerState::pack_all(ChunkPacker& with, std::span<const TensorView> tensors,
                           msg::Commit& commit, const ChunkPacker::Send& to) {
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!tensors[tensor]) continue;
    commit.present[tensor] = 1;
    for (const uint32_t chunk : placement->of_tensor(tensor)) {
      if (commit.revisions[chunk] != 0) continue;
      commit.revisions[chunk] = pusher.next_revision();
      with.pack(chunk, commit.revisions[chunk], tensors, to);
    }
  }
  with.flush();
}

void WorkerState::pack_buffers(std::span<const TensorView> all, msg::Commit& commit,
                               const ChunkPacker::Send& to) {
  std::vector<TensorView> buffers(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (spec.tensors[i].kind == TensorKind::Buffer) buffers[i] = all[i];
  }
  pack_all(*packer, buffers, commit, to);
}

std::vector<OutgoingChunk> WorkerState::offer_buffers(std::span<const TensorView> all,
                                                      msg::Commit& commit) {
  std::vector<OutgoingChunk> kept;
  const ChunkPacker::Send keep = [&](OutgoingChunk chunk) { kept.push_back(std::move(chunk)); };
  pack_buffers(all, commit, settings.rank == 0 ? to_session : keep);
  return kept;
}

void WorkerState::push_whole(ChunkPacker& with, std::span<const TensorView> tensors,
                             msg::Commit& commit) {
  pack_all(with, tensors, commit, to_session);
  OutgoingRows all = rows.nothing();
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (tensors[tensor] && has_rows(spec.tensors[tensor]))
      pack_all_rows(spec, tensor, tensors[tensor], with, all);
  }
  session().post([all = std::move(all)](Client& client, Time) { client.push_rows(all); });
}

// ---- Rounds ----

ClientHandle::Command WorkerState::commit_command(msg::Commit commit,
                                                  std::vector<OutgoingChunk> buffers) {
  if (!commit.report) commit.report = std::make_unique<msg::Report>(script.report(groups(), steps));
  packer->flush();  // A push that came after the commit would count towards the next round.
  rows.expire();
  return
      [commit = std::move(commit), buffers = std::move(buffers)](Client& client, Time now) mutable {
        client.commit(std::move(commit), std::move(buffers), now);
      };
}

msg::Done WorkerState::run_round(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                                 const Session::OnChunk& on_chunk) {
  ClientHandle::Command command = commit_command(std::move(commit), std::move(buffers));
  msg::Done done;
  try {
    done = session().call(std::move(command), on_chunk);
  } catch (...) {
    packer->finish_unpacking();  // The program may free the tensors now.
    registration.leave();
    throw;
  }
  packer->finish_unpacking();
  pusher.start_round();
  remotes.on_round(done);
  if (done.operation == Operation::Step) ++steps;
  return done;
}

msg::Done WorkerState::install(std::span<const TensorView> all,
                               const std::function<msg::Done(const Session::OnChunk&)>& wait) {
  const auto on_chunk = [&](const IncomingChunk& chunk) {
    packer->unpack(chunk, all);
    // DDP leaves buffers' version counts alone, so that an earlier forward stays usable.
    if (placement->chunks()[chunk.data.chunk].is_buffer) return;
    for (const Segment& segment : packer->changed_segments(chunk))
      written_.push_back(segment.tensor);
  };
  try {
    msg::Done done = wait(on_chunk);
    accept_written();
    return done;
  } catch (const PeerLostError&) {
    accept_written();  // An open job goes on, and what did come is no edit of the script's.
    throw;
  } catch (...) {
    packer->finish_unpacking();
    throw;
  }
}

void WorkerState::accept_written() {
  packer->finish_unpacking();
  std::vector<uint32_t> written = std::exchange(written_, {});
  if (written.empty()) return;
  std::sort(written.begin(), written.end());
  written.erase(std::unique(written.begin(), written.end()), written.end());
  model.mark_written(written);
  const std::vector<TensorView> marked = values();
  for (const uint32_t i : written) guard.accept(i, marked[i], steps);
}

void WorkerState::on_rows(const IncomingRows& incoming) {
  const RowBlock& block = incoming.block;
  if (incoming.array >= 0) {
    expect(on_state_rows != nullptr, "optimizer state came unasked");
    on_state_rows(block);
  } else if (spec.tensors[block.tensor()].kind == TensorKind::Table) {
    rows.receive(block);
  } else if (block.size() > 0) {
    model.write_rows(block);
    written_.push_back(block.tensor());
  }
}

msg::Done WorkerState::pull_weights(const std::function<bool(uint32_t)>& leaves_out) {
  rows.expire();
  return install(values(), [&](const Session::OnChunk& on_chunk) {
    return session().fetch(-1, [&](IncomingChunk chunk) {
      for (const Segment& segment : placement->chunks()[chunk.data.chunk].segments) {
        if (leaves_out && leaves_out(segment.tensor))
          chunk.data.unchanged.push_back(segment.tensor);
      }
      on_chunk(chunk);
    });
  });
}

void WorkerState::set_weights(bool source) {
  const std::vector<TensorView> all = values();
  msg::Commit commit = new_commit(Operation::SetWeights);
  if (source) {
    remotes.push(commit, steps);
    push_whole(*packer, all, commit);
  }
  install(all, [&](const Session::OnChunk& on_chunk) {
    return run_round(std::move(commit), {}, on_chunk);
  });
  for (size_t i = 0; source && i < all.size(); ++i) guard.accept(i, all[i], steps);
}

void WorkerState::record_step(const msg::Done& done, bool overflow_is_expected) {
  skipped = !done.skipped.empty();
  pusher.on_outcome(!skipped);
  grad_norm = done.grad_norm;
  owes_snapshot = done.wants_snapshot;
  metrics.of_step = done.metrics;
  metrics.of_validation.clear();
  if (!done.resized_buffers.empty()) {
    script.keep(ScriptState::kResizedBuffers, done.resized_buffers);
    model.unpack_resized_buffers(done.resized_buffers, false);
  }
  // DDP would have applied it, so say so: at the 1st, 2nd, 4th, 8th time and so on.
  if (skipped && !overflow_is_expected && std::has_single_bit(++unexpected_skips_)) {
    say(fmt::format("{}: step {} was skipped, because {}. Steps skipped so far: {}.",
                    job_label(spec), std::max<int64_t>(steps - 1, 0), printable(done.skipped),
                    unexpected_skips_));
  }
}

}  // namespace shardstep
