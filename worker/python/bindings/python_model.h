#pragma once

#include <string>
#include <vector>

#include <nanobind/nanobind.h>

#include "worker/core/model/model_adapter.h"

namespace shardstep {

namespace nb = nanobind;

/// Takes the GIL, runs any signal handlers, and throws what they raise.
void check_python_signals();

/// Shows the core a shardstep._model_adapter.ModelAdapter. It reads tensors through their Python
/// attributes, so it needs no LibTorch and works with any version of torch. The ModelAdapter calls
/// take the GIL themselves; the others need it held.
class PythonModel final : public ModelAdapter {
 public:
  explicit PythonModel(nb::object model);

  const std::vector<TensorSpec>& manifest() const { return manifest_; }
  /// `of` is a torch.Tensor that belongs to the manifest's entry `tensor`, or None.
  TensorView view(nb::handle of, size_t tensor) const;
  /// For a list with one item per tensor.
  std::vector<TensorView> views(nb::handle list) const;
  /// For a contiguous tensor on the host that is in no manifest: ids, or rows.
  TensorView plain_view(nb::handle of) const;

  std::vector<TensorView> values() override;
  std::vector<TensorView> gradients() override;
  ParameterGroups groups() override;
  void set_group(size_t group, const Hyperparameters& settings) override;
  std::vector<RemoteSubmodule> remote_parts() override;
  std::optional<std::string> replaced_parameter() override;
  std::string pack_resized_buffers() override;
  void unpack_resized_buffers(const std::string& packed, bool rewind) override;
  TensorView create_gradient(uint32_t tensor) override;
  void scale_gradients(double factor) override;
  void mark_written(std::span<const uint32_t> tensors) override;
  double gradient_norm() override;
  std::vector<StateTensor> optimizer_state() override;
  void load_optimizer_state(std::span<const TensorSpec> tensors, const FillState& fill) override;
  void stop_guarding() override;
  RowGradient sparse_gradient(uint32_t tensor) override;
  void write_rows(const RowBlock& rows) override;
  void begin_slot(uint64_t seed) override;
  void check_interrupt() override { check_python_signals(); }

 private:
  TensorView view_as(nb::handle of, const TensorSpec& spec) const;
  DType checked_dtype(nb::handle tensor, const std::string& name) const;

  nb::object model_;
  std::vector<TensorSpec> manifest_;
  /// torch's dtype objects, in the order of DType.
  std::vector<nb::object> dtypes_;
  nb::object strided_;

  /// Looking an attribute up by a C string would make a Python string each time.
  struct Names {
    static nb::object intern(const char* name) {
      return nb::steal(PyUnicode_InternFromString(name));
    }
    nb::object dtype = intern("dtype");
    nb::object layout = intern("layout");
    nb::object is_cpu = intern("is_cpu");
    nb::object is_cuda = intern("is_cuda");
    nb::object get_device = intern("get_device");
    nb::object current_stream = intern("current_stream");
    nb::object storage = intern("untyped_storage");
    nb::object data_ptr = intern("data_ptr");
    nb::object numel = intern("numel");
    nb::object version = intern("_version");
    nb::object is_contiguous = intern("is_contiguous");
  } names_;
};

/// For a shardstep._tables.Table. Throws UsageError.
TensorSpec describe_python_table(nb::handle table);

/// Views are released on any thread, and ZeroMQ's must never wait for the GIL. So their tensors
/// are only queued there, and this frees them. It needs the GIL.
void free_released_tensors();
/// An owner for the core, which may release it on any thread.
std::shared_ptr<void> share(nb::object object);

/// Around every call into the core. It may wait for a peer, or for a thread that is in another
/// call and needs the GIL.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    PyEval_RestoreThread(thread_);
    free_released_tensors();
  }

 private:
  PyThreadState* thread_;
};

OptimizerKind optimizer_named(std::string_view name);

}  // namespace shardstep
