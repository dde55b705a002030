#include "worker/torch/local_optimizer.h"

#include <bit>
#include <sstream>
#include <typeinfo>

#include <ATen/ops/from_blob.h>
#include <c10/util/Type.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"

namespace shardstep {
namespace {

using Json = nlohmann::json;
using Names = std::map<std::string, std::string>;

constexpr char kMark = '@';

std::string translated(const std::string& text, const Names& names) {
  const auto found = names.find(text);
  return found == names.end() ? text : found->second;
}

/// A value becomes a pair of its type and its contents.
class ArchiveFlattener {
 public:
  explicit ArchiveFlattener(const Names& names) : names_(names) {}

  Json flatten(const c10::IValue& value, const std::string& path, bool is_buffer = false) {
    if (value.isNone()) return Json::array({"none", nullptr});
    if (value.isBool()) return Json::array({"bool", value.toBool()});
    if (value.isInt()) return Json::array({"int", value.toInt()});
    if (value.isDouble()) return Json::array({"double", std::bit_cast<int64_t>(value.toDouble())});
    if (value.isString()) return Json::array({"text", translated(value.toStringRef(), names_)});
    if (value.isTensor() && !value.toTensor().defined()) return Json::array({"undefined", nullptr});
    if (value.isTensor()) {
      tensors[path] = value.toTensor().detach().contiguous();
      return Json::array({is_buffer ? "buffer" : "tensor", path});
    }
    if (value.isObject()) return Json::array({"archive", flatten_fields(*value.toObject(), path)});
    if (!value.isTuple() && !value.isTensorList()) {
      throw UsageError(
          fmt::format("{} is a {}, and a checkpoint holds only numbers, text, tensors, tuples and "
                      "lists of tensors.",
                      quote(path), value.tagKind()));
    }
    Json items = Json::array();
    for (const c10::IValue& item : value.isTuple()
                                       ? c10::ArrayRef<c10::IValue>(value.toTupleRef().elements())
                                       : value.toListRef())
      items.push_back(flatten(item, fmt::format("{}.{}", path, items.size())));
    return Json::array({value.isTuple() ? "tuple" : "tensors", std::move(items)});
  }

  std::map<std::string, at::Tensor> tensors;

 private:
  Json flatten_fields(const c10::ivalue::Object& archive, const std::string& path) {
    Json fields = Json::object();
    const auto type = archive.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string key = translated(type->getAttributeName(slot), names_);
      // So that a tensor has the name that the servers' own optimizers would give it.
      const bool is_left_out = path == "optimizer" && key == "state";
      fields[key] =
          flatten(archive.getSlot(slot),
                  is_left_out ? path : path + "." + key.substr(key.starts_with(kMark) ? 1 : 0),
                  !type->is_parameter(slot));
    }
    return fields;
  }

  const Names& names_;
};

/// Throws std::exception for anything that ArchiveFlattener did not make.
struct ArchiveBuilder {
  static constexpr int kDeepest = 32;

  c10::IValue value_of(const Json& pair, int depth) const {
    if (depth > kDeepest) throw std::invalid_argument("it is nested too deeply");
    const auto type = pair.at(0).get<std::string>();
    const Json& contents = pair.at(1);
    if (type == "none") return {};
    if (type == "bool") return contents.get<bool>();
    if (type == "int") return contents.get<int64_t>();
    if (type == "double") return std::bit_cast<double>(contents.get<int64_t>());
    if (type == "text") return translated(contents.get<std::string>(), addresses);
    if (type == "undefined") return at::Tensor();
    if (type == "tensor" || type == "buffer") return tensors.at(contents.get<std::string>());
    std::vector<c10::IValue> items;
    for (const Json& item : contents) items.push_back(value_of(item, depth + 1));
    if (type == "tuple") return c10::ivalue::Tuple::create(std::move(items));
    c10::List<at::Tensor> list;
    for (const c10::IValue& item : items) list.push_back(item.toTensor());
    return list;
  }

  void fill(torch::serialize::OutputArchive& archive, const Json& fields, int depth) const {
    if (depth > kDeepest) throw std::invalid_argument("it is nested too deeply");
    for (const auto& field : fields.items()) {
      const std::string key = translated(field.key(), addresses);
      const Json& pair = field.value();
      if (pair.at(0) == "archive") {
        torch::serialize::OutputArchive nested(archive.compilation_unit());
        fill(nested, pair.at(1), depth + 1);
        archive.write(key, nested);
      } else if (const c10::IValue value = value_of(pair, depth); value.isTensor()) {
        archive.write(key, value.toTensor(), pair.at(0) != "tensor");
      } else {
        archive.write(key, value);
      }
    }
  }

  const std::map<std::string, at::Tensor>& tensors;
  const Names& addresses;
};

std::string class_of(const torch::optim::Optimizer& optimizer) {
  return c10::demangle(typeid(optimizer).name());
}

}  // namespace

void LocalOptimizer::name_parameter(const at::Tensor& parameter, const std::string& name) {
  const std::string address =
      std::to_string(std::bit_cast<uintptr_t>(parameter.unsafeGetTensorImpl()));
  // With the mark, a parameter named "step" is not taken for an archive's own key of that name.
  names_[address] = kMark + name;
  addresses_[kMark + name] = address;
  device_ = parameter.device();
}

torch::optim::Optimizer& LocalOptimizer::following(const torch::optim::Optimizer& master) {
  optimizer_->param_groups().clear();
  for (const auto& group : master.param_groups()) optimizer_->param_groups().push_back(group);
  return *optimizer_;
}

void LocalOptimizer::write(torch::serialize::OutputArchive& archive) const {
  // LBFGS keeps undefined tensors in this scratch space, and LibTorch cannot save those.
  for (const auto& [parameter, state] : optimizer_->state()) {
    if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(state.get()))
      lbfgs->al(std::nullopt);
  }
  optimizer_->save(archive);
}

std::vector<LocalOptimizer::NamedTensor> LocalOptimizer::save() const {
  torch::serialize::OutputArchive archive(std::make_shared<torch::jit::CompilationUnit>());
  write(archive);
  std::stringstream bytes;
  archive.save_to(bytes);
  ArchiveFlattener flattener(names_);
  const Json contents =
      flattener.flatten(torch::jit::load(bytes, c10::kCPU)._ivalue(), "optimizer");
  if (flattener.tensors.empty() && !optimizer_->state().empty()) {
    throw UsageError(
        class_of(*optimizer_) +
        " has state that its save() leaves out, so the job could not be resumed. Give it "
        "save() and load().");
  }
  std::string text = Json{{"class", class_of(*optimizer_)}, {"archive", contents}}.dump();
  std::vector<NamedTensor> all;
  all.reserve(flattener.tensors.size());
  for (const auto& [name, values] : flattener.tensors) all.push_back({name, values});
  all.push_back(
      {kStructure,
       at::from_blob(text.data(), {static_cast<int64_t>(text.size())}, c10::kByte).clone()});
  return all;
}

void LocalOptimizer::load(const std::map<std::string, at::Tensor>& tensors) try {
  if (!tensors.contains(kStructure)) throw std::invalid_argument("it is from a Python optimizer");
  const at::Tensor& text = tensors.at(kStructure);
  const auto* first = static_cast<const char*>(text.data_ptr());
  const Json structure = Json::parse(first, first + text.nbytes());
  if (const auto was = structure.at("class").get<std::string>(); was != class_of(*optimizer_))
    throw std::invalid_argument("it is from a " + was);

  std::map<std::string, at::Tensor> placed;
  for (const auto& [name, values] : tensors)
    placed[name] = values.dim() == 0 ? values : values.to(device_);
  torch::serialize::OutputArchive archive(std::make_shared<torch::jit::CompilationUnit>());
  ArchiveBuilder{placed, addresses_}.fill(archive, structure.at("archive").at(1), 0);
  std::stringstream bytes;
  archive.save_to(bytes);
  torch::serialize::InputArchive input;
  input.load_from(bytes);
  optimizer_->state().clear();
  optimizer_->load(input);
} catch (const std::exception& error) {
  const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
  throw MismatchError(fmt::format(
      "the checkpoint's optimizer state does not fit this {}: {}. Give it the class and the "
      "parameter groups that it had, or choose another job name.",
      class_of(*optimizer_),
      printable(of_torch != nullptr ? of_torch->what_without_backtrace() : error.what())));
}

}  // namespace shardstep
