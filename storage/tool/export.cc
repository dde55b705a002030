#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/files/files.h"
#include "storage/files/safetensors.h"
#include "storage/tool/arrays.h"
#include "storage/tool/report.h"
#include "storage/tool/selection.h"

namespace shardstep::ckpt {
namespace {

void export_checkpoint(const CheckpointPtr& checkpoint, const Options& options) {
  if (options.ema && checkpoint->header().spec.ema_decay == 0) {
    throw UsageError(fmt::format("{} has no moving average, since it was run without ema_decay.",
                                 checkpoint->label()));
  }
  const Arrays arrays =
      arrays_of(checkpoint, Include{.optimizer = options.optimizer, .ema_as_weights = options.ema});
  TensorExtents extents;
  Json left_out = Json::array();
  for (const auto& [name, array] : arrays) {
    if (array.open) {
      extents[name] = {array.dtype, array.shape};
    } else {
      left_out.push_back(name);
    }
  }
  const PartHeader& header = checkpoint->header();
  const std::string start =
      lay_out_safetensors(extents, {{"shardstep.job", printable(header.spec.name)},
                                    {"shardstep.step", std::to_string(header.name.step)}});

  const FileReplacement file(options.file);
  file.write(0, start);
  uint64_t bytes = start.size();
  for (const auto& [name, extent] : extents) {
    uint64_t offset = extent.offset;
    for (auto next = as_in_model(arrays.at(name)).open(); const auto piece = next();) {
      file.write(offset, {piece->at<char>(), piece->size()});
      offset += piece->size();
    }
    bytes += extent.bytes();
  }
  file.commit();

  if (!left_out.empty()) {
    fmt::print(stderr,
               "shardstep-ckpt: warning: these frozen tensors stay on the workers, so the file "
               "lacks them and needs strict=False: {}\n",
               cell(left_out));
  }
  Json report = describe(*checkpoint);
  report.update(Json{{"file", options.file.string()},
                     {"tensors", extents.size()},
                     {"bytes", bytes},
                     {"left_out", left_out}});
  if (options.json) {
    print_json(report);
  } else {
    fmt::print("wrote {} to {}: {}, {}\n", checkpoint->label(), quote(options.file.string()),
               counted(extents.size(), "tensor"), format_bytes(bytes));
  }
}

}  // namespace

int export_file(const Options& options) {
  open_checkpoint(options.selection,
                  [&](const CheckpointPtr& checkpoint) { export_checkpoint(checkpoint, options); });
  return 0;
}

}  // namespace shardstep::ckpt
