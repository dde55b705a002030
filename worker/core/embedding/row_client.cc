#include "worker/core/embedding/row_client.h"

#include "common/base/text.h"

namespace shardstep {

RowClient::RowClient(const JobSpec& spec) : spec_(spec), fetched_(spec.addresses.size()) {
  for (uint32_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    if (has_rows(spec.tensors[tensor])) tensors_.push_back(tensor);
  }
}

OutgoingRows RowClient::nothing() const {
  return OutgoingRows(tensors_.empty() ? 0 : spec_.addresses.size());
}

void RowClient::look_up(ReconnectingSession& sessions, WantedRows wanted, FetchedRows& into) {
  const Lookups lookups = make_lookups(spec_, std::move(wanted), false);
  const std::shared_ptr<void> restore(nullptr, [this](void*) { receiving_ = &fetched_; });
  receiving_ = &into;
  sessions.insist([&] {
    into.clear();
    sessions.session().call([lookups](Client& client, Time now) { client.look_up(lookups, now); });
  });
}

void RowClient::fetch(ReconnectingSession& sessions, WantedRows wanted) {
  look_up(sessions, std::move(wanted), fetched_);
}

void RowClient::read(ReconnectingSession& sessions, uint32_t table, std::span<const int64_t> ids,
                     float* out) {
  ++reads_;
  const size_t dim = row_dim(spec_.tensors[table]);
  std::vector<size_t> missing;
  WantedRows wanted;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (const float* row = fetched_.find(table, ids[i])) {
      std::copy_n(row, dim, out + i * dim);
    } else {
      missing.push_back(i);
    }
  }
  if (missing.empty()) return;
  std::vector<int64_t>& missing_ids = wanted[table];
  for (const size_t i : missing) missing_ids.push_back(ids[i]);
  FetchedRows answer(spec_.addresses.size());
  look_up(sessions, std::move(wanted), answer);
  for (const size_t i : missing) {
    const float* row = answer.find(table, ids[i]);
    if (row == nullptr)
      throw ProtocolError("protocol error: a shard left a row out of its answer.");
    std::copy_n(row, dim, out + i * dim);
  }
}

void RowClient::add_gradient(uint32_t table, RowGradient gradient) {
  gradients_.push_back({table, reads_, std::move(gradient)});
}

void RowClient::forget_gradients(std::optional<uint32_t> table) {
  std::erase_if(gradients_,
                [&](const Gradient& gradient) { return !table || gradient.table == table; });
  if (!table) fingerprints_.clear();
}

void RowClient::forget_earlier_gradients() {
  std::erase_if(gradients_, [&](const Gradient& gradient) { return gradient.reads < reads_; });
}

OutgoingRows RowClient::pack_gradients(ModelAdapter& model, msg::Commit& commit) const {
  OutgoingRows rows = nothing();
  for (const uint32_t tensor : tensors_) {
    std::vector<RowGradient> own;
    for (const Gradient& gradient : gradients_) {
      if (gradient.table == tensor) own.push_back(gradient.rows);
    }
    if (spec_.tensors[tensor].kind == TensorKind::Sparse) {
      RowGradient gradient = model.sparse_gradient(tensor);
      const auto fingerprint = fingerprints_.find(tensor);
      if (gradient.ids.elements > 0 && fingerprint != fingerprints_.end() &&
          fingerprint->second != gradient.version) {
        throw UsageError(
            "the gradient of " + quote(spec_.tensors[tensor].name) +
            " was edited after backward. Under DDP that would edit the average, and here "
            ".grad is only this worker's. To clip, call optimizer.clip_grad_norm_().");
      }
      if (gradient.ids) own.push_back(std::move(gradient));
    }
    commit.present[tensor] = own.empty() ? 0 : 1;
    if (!pack_row_gradients(spec_, tensor, own, rows) && commit.non_finite < 0) {
      commit.non_finite = static_cast<int32_t>(tensor);
    }
  }
  return rows;
}

}  // namespace shardstep
