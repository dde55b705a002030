#include "server/store/row_store.h"

#include <algorithm>

#include <fmt/format.h>

namespace shardstep {
namespace {

/// Fails the checkpoint that reads it.
class FailedSnapshot final : public RowSnapshot {
 public:
  explicit FailedSnapshot(std::string why) : why_(std::move(why)) {}
  void read_all(const std::function<void(const RowSpan&)>& /*on_rows*/) override {
    throw DataError(why_);
  }

 private:
  std::string why_;
};

}  // namespace

RowStore::RowStore(const ShardContext& context, uint64_t memory)
    : context_(context),
      memory_(memory),
      lane_(fmt::format("rows {} {}", static_cast<uint64_t>(context.out.epoch()),
                        context.layout.shard)),
      engine_(make_engine()) {}

std::shared_ptr<RowEngine> RowStore::make_engine() const {
  const auto& tensors = context_.spec.tensors;
  if (std::none_of(tensors.begin(), tensors.end(), has_rows)) return nullptr;
  const ServerContext& server = context_.out.server();
  return std::make_shared<RowEngine>(context_.layout,
                                     TableSet::Options{memory_, server.data_dir / "scratch"});
}

void RowStore::take_over(Parked parked, uint64_t clock) {
  engine_ = std::move(parked.engine);
  lane_ = std::move(parked.lane);
  clock_ = parked.clock;
  if (clock != clock_) queue([](RowEngine& engine) { engine.tables().revert(); }, [] {});
}

void RowStore::close() {
  if (!any()) return;
  ServerContext& server = context_.out.server();
  const auto counters = std::make_shared<TableSet::Counters>();
  auto count = [counters, engine = std::exchange(engine_, nullptr)] {
    *counters = engine->tables().counters();
  };
  auto say = [&server, counters, label = context_.out.labelled("")](const IoTask::Outcome&) {
    const uint64_t reads = counters->hits + counters->misses;
    if (reads == 0) return;
    server.effects.notes.push_back(
        {false,
         fmt::format(
             "{}{} rows here; {:.2f}% of {} row reads were from memory", label, counters->rows,
             100.0 * static_cast<double>(counters->hits) / static_cast<double>(reads), reads)});
  };
  server.effects.io_tasks.push_back({lane_, std::move(count), std::move(say), counters});
}

void RowStore::queue(std::function<void(RowEngine&)> work, Then then) {
  if (!any()) return then();
  context_.busy.begin(context_.out.now());
  context_.out.io_task(
      lane_, [engine = engine_, work = std::move(work)] { work(*engine); },
      [this, then = std::move(then)](const IoTask::Outcome& failure) {
        context_.busy.end(context_.out.now());
        context_.guarded([&] { failure ? throw_typed(*failure) : then(); });
      });
}

// ---- Rounds ----

void RowStore::keep_version() {
  queue([](RowEngine& engine) { engine.tables().keep_version(); }, [] {});
}

void RowStore::measure(const std::shared_ptr<RowUpdate>& update, Then then) {
  queue([update](RowEngine& engine) { engine.sum(*update, true); }, std::move(then));
}

void RowStore::apply(const std::shared_ptr<RowUpdate>& update, float clip_factor, Then then) {
  auto work = [update, clip_factor, clock = ++clock_](RowEngine& engine) {
    if (update->plan->decision.operation != Operation::Step) return engine.set(*update, clock);
    if (!update->inputs.empty()) engine.sum(*update, false);
    engine.step(*update, clip_factor, clock);
  };
  queue(std::move(work), std::move(then));
}

// This also serves a shard that has halted, so it is not guarded.
void RowStore::snapshot(bool kept, std::function<void(std::shared_ptr<RowSnapshot>)> then) {
  if (!any()) return then(nullptr);
  const auto taken = std::make_shared<std::shared_ptr<RowSnapshot>>();
  context_.out.io_task(
      lane_, [engine = engine_, kept, taken] { *taken = engine->tables().snapshot(kept); },
      [taken, then = std::move(then)](const IoTask::Outcome& failure) {
        then(failure ? std::make_shared<FailedSnapshot>(failure->what()) : std::move(*taken));
      });
}

// ---- Reads ----

void RowStore::answer(const std::vector<uint32_t>& seats, Read read, int array,
                      const msg::Done& done, bool ends) {
  const auto blocks = std::make_shared<std::vector<RowBlock>>();
  queue([blocks, read = std::move(read)](RowEngine& engine) { read(engine, *blocks); },
        [this, blocks, seats, array, done, ends] {
          for (const uint32_t seat : seats) {
            for (const RowBlock& block : *blocks) {
              context_.tell(
                  seat, msg::Rows{.round = done.round, .tensor = block.tensor(), .array = array},
                  block.payload());
            }
            if (ends) context_.tell(seat, done);
          }
        });
}

// A task for each block, so that one is on its way while the next is read.
void RowStore::send_rows(uint32_t seat, const Wanted& wanted, const msg::Done& done) {
  for (const auto& [tensor, ids] : wanted) {
    in_blocks(ids, row_dim(context_.spec.tensors[tensor]), [&, tensor = tensor](auto some) {
      const auto read = [tensor, own = std::vector(some.begin(), some.end())](
                            RowEngine& engine, std::vector<RowBlock>& out) {
        engine.read(tensor, own, -1, out);
      };
      answer({seat}, read, -1, done, false);
    });
  }
}

void RowStore::look_up(uint32_t seat, const msg::Lookup& request, const Bytes& ids) {
  expect(request.tensors.size() == request.counts.size(), "a lookup is malformed");
  std::span<const int64_t> rest(ids.at<int64_t>(), ids.size() / sizeof(int64_t));
  Wanted wanted;
  uint64_t bytes = 0;
  for (size_t i = 0; i < request.tensors.size(); ++i) {
    expect(request.counts[i] <= rest.size(), "a lookup has too few ids");
    const auto some = rest.first(request.counts[i]);
    check_ids(context_.spec, request.tensors[i], context_.layout.shard, some);
    wanted.emplace_back(request.tensors[i], std::vector(some.begin(), some.end()));
    bytes += some.size() * row_dim(context_.spec.tensors[request.tensors[i]]) * sizeof(float);
    rest = rest.subspan(some.size());
  }
  expect(bytes <= limits::kLookupBytes, "a lookup is too large");
  if (request.deferred) {
    readers_[seat].deferred = std::move(wanted);
    return;
  }
  msg::Done done;
  done.round = request.round;
  send_rows(seat, wanted, done);
  queue([](RowEngine&) {}, [this, seat, done] { context_.tell(seat, done); });
}

void RowStore::catch_up(const std::vector<uint32_t>& seats, const msg::Done& done) {
  std::map<std::optional<uint64_t>, std::vector<uint32_t>> by_clock;
  for (const uint32_t seat : seats) {
    Reader& reader = readers_[seat];
    by_clock[std::exchange(reader.seen, clock_)].push_back(seat);
    send_rows(seat, std::exchange(reader.deferred, {}), done);
  }
  for (const auto& [since, alike] : by_clock) {
    const auto read = [since = since](RowEngine& engine, std::vector<RowBlock>& out) {
      engine.read_changed(since, out);
    };
    answer(alike, read, -1, done, true);
  }
}

void RowStore::send_state(uint32_t seat, int array, const msg::Done& done) {
  std::vector<uint32_t> tensors;
  for (uint32_t tensor = 0; tensor < context_.spec.tensors.size(); ++tensor) {
    if (context_.spec.tensors[tensor].kind == TensorKind::Sparse &&
        has_array(done.index->arrays[tensor], array)) {
      tensors.push_back(tensor);
    }
  }
  const auto read = [tensors, array](RowEngine& engine, std::vector<RowBlock>& out) {
    for (const uint32_t tensor : tensors) engine.read(tensor, engine.all_ids(tensor), array, out);
  };
  answer({seat}, read, array, done, true);
}

}  // namespace shardstep
