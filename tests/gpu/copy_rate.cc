// The rates at which DevicePacker moves a large tensor, beside one plain copy to or from pinned
// memory: bench-copy cuda|test MEBIBYTES.

#include <algorithm>
#include <iostream>

#include "worker/core/device/test_device.h"
#include "worker/core/packing/device_packer.h"

namespace shardstep {
namespace {

void compare(const std::shared_ptr<Device>& device, int64_t bytes) {
  const auto placement = std::make_shared<Placement>(JobSpec{
      .tensors = {{.shape = {bytes / 4}}}, .chunk_bytes = 1U << 20U, .addresses = {"server"}});
  const auto stream = device->make_stream();
  const auto memory = std::make_shared<Bytes>(device->allocate(bytes));
  const Bytes pinned = device->allocate_pinned(bytes);
  std::fill_n(pinned.data(), bytes, std::byte{0});
  const std::array tensors = {TensorView{.owner = memory,
                                         .data = memory->data(),
                                         .elements = static_cast<uint64_t>(bytes / 4),
                                         .stream = stream.get()}};
  DevicePacker packer(placement, device);

  const auto measure = [&](const char* label, auto work) {
    std::array<double, 9> rates{};
    for (double& rate : rates) {
      const Time began = Clock::now();
      work();
      device->wait_on_host(device->record(stream.get()), "the copies");
      rate = static_cast<double>(bytes) / seconds(Clock::now() - began) / 1e9;
    }
    std::sort(rates.begin(), rates.end());
    std::cout << label << ' ' << rates[rates.size() / 2] << '\n';
  };
  measure("plain_to_device",
          [&] { device->copy(stream.get(), memory->data(), pinned.data(), bytes); });
  measure("plain_to_host",
          [&] { device->copy(stream.get(), pinned.data(), memory->data(), bytes); });
  measure("staged_to_host", [&] {
    for (const uint32_t chunk : placement->of_tensor(0))
      packer.pack(chunk, 1, tensors, [](const auto&) {});
    packer.flush();
  });
  measure("staged_to_device", [&] {
    for (const uint32_t chunk : placement->of_tensor(0)) {
      packer.unpack({{.chunk = chunk}, pinned.slice(0, placement->chunks()[chunk].bytes)}, tensors);
    }
    packer.finish_unpacking();
  });
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  if (argc != 3) return 64;
  const bool on_gpu = std::string_view(argv[1]) == "cuda";
  shardstep::compare(
      on_gpu ? shardstep::open_cuda_device(0) : std::make_shared<shardstep::TestDevice>(0),
      std::stol(argv[2]) << 20U);
}
