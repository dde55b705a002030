#include "shardstep/remote_module.h"

#include <exception>

#include <torch/csrc/autograd/graph_task.h>

#include "worker/core/remote/remote_module_client.h"
#include "worker/core/remote/served_module_adapter.h"
#include "worker/torch/remote_values.h"

namespace shardstep {
namespace {

/// One call, for as long as its future or its graph is alive.
///
/// It is two nodes of the graph. The later one sends the gradients, and the earlier one waits for
/// the answer. Autograd runs later nodes first, so calls that were in flight together in the
/// forward pass are so again in the backward pass.
class RemoteCall {
 public:
  RemoteCall(std::shared_ptr<RemoteModuleClient> caller, uint64_t number, const Tensors& inputs)
      : caller_(std::move(caller)), number_(number) {
    for (const at::Tensor& input : inputs) devices_.push_back(input.device());
  }
  RemoteCall(const RemoteCall&) = delete;
  RemoteCall& operator=(const RemoteCall&) = delete;
  ~RemoteCall() {
    caller_->release(number_);
    caller_->release(backward_);
  }

  bool is_answered() const { return caller_->is_answered(number_); }
  Value wait() const { return caller_->wait(number_).value; }

  Tensors send_gradients(const Tensors& gradients) {
    if (at::GradMode::is_enabled()) throw no_second_derivative(caller_->name());
    const bool is_for_all_leaves = torch::autograd::get_current_graph_task_exec_info()->empty();
    backward_ =
        caller_->backward(number_, flatten_gradients(gradients),
                          torch::autograd::get_current_graph_task_keep_graph(), is_for_all_leaves);
    return {at::Tensor()};
  }

  Tensors receive_gradients() const {
    Tensors gradients = build_gradients(caller_->wait(backward_).value);
    expect(gradients.size() == devices_.size(), "a host sent the wrong number of gradients");
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) gradients[i] = gradients[i].to(devices_[i]);
    }
    gradients.emplace_back();  // For the anchor.
    return gradients;
  }

 private:
  std::shared_ptr<RemoteModuleClient> caller_;
  uint64_t number_;
  uint64_t backward_ = 0;
  std::vector<c10::Device> devices_;
};

}  // namespace

struct RemoteFuture::State {
  std::shared_ptr<RemoteCall> call;
  /// Joins the call's two nodes.
  Tensors token;
  std::optional<c10::Device> device;
  std::optional<c10::IValue> result;
  std::exception_ptr failure;
};

bool RemoteFuture::done() const { return state_->call->is_answered(); }

c10::IValue RemoteFuture::wait() const {
  State& state = *state_;
  if (state.failure) std::rethrow_exception(state.failure);
  if (state.result) return *state.result;
  try {
    return state.result.emplace(
        build_value(state.call->wait(), state.device, [&](const Tensors& outputs) {
          return bridge(state.token, outputs, [call = state.call](const Tensors& gradients) {
            return call->send_gradients(gradients);
          });
        }));
  } catch (const Error&) {
    state.failure = std::current_exception();
    throw;
  }
}

RemoteModuleImpl::RemoteModuleImpl(const std::string& name, const Options& options)
    : caller_(RemoteModuleClient::find(name, options, [] {})) {}

at::Tensor RemoteModuleImpl::forward(const at::Tensor& input) {
  const c10::IValue result = forward_async({input}).wait();
  if (result.isTensor()) return result.toTensor();
  throw UsageError("the remote module returned a " + result.tagKind() + ". Use forward_async().");
}

RemoteFuture RemoteModuleImpl::forward_async(const RemoteArguments& arguments) {
  Tensors tensors;
  const c10::impl::GenericDict no_keywords(c10::AnyType::get(), c10::AnyType::get());
  Value flat = flatten_value(
      c10::ivalue::Tuple::create(c10::ivalue::Tuple::create(arguments), no_keywords), tensors);
  const bool with_graph = at::GradMode::is_enabled();
  Tensors inputs = requiring_grad(tensors);
  const auto call = std::make_shared<RemoteCall>(
      caller_, caller_->forward(std::move(flat), is_training(), with_graph), inputs);

  RemoteFuture future;
  future.state_ = std::make_shared<RemoteFuture::State>(RemoteFuture::State{.call = call});
  if (!tensors.empty()) future.state_->device = tensors.front().device();
  if (with_graph) {
    inputs.push_back(make_anchor());
    future.state_->token = bridge(inputs, {inputs.back().detach()},
                                  [call](const Tensors&) { return call->receive_gradients(); });
  }
  return future;
}

std::map<std::string, at::Tensor> RemoteModuleImpl::gradients() {
  std::map<std::string, at::Tensor> named;
  for (const auto& entry : build_value(caller_->wait(caller_->gradients()).value).toGenericDict())
    named[entry.key().toStringRef()] =
        entry.value().isNone() ? at::Tensor() : entry.value().toTensor();
  return named;
}

void RemoteModuleImpl::zero_grad(bool set_to_none) { caller_->zero_gradients(set_to_none); }

void RemoteModuleImpl::close() { caller_->close(); }

}  // namespace shardstep
