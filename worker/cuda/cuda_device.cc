// Device on the CUDA runtime. The runtime is linked statically and loads the driver on first use,
// so a program that has this file also runs where there is no driver.

#include <dlfcn.h>

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include "common/base/text.h"
#include "shardstep/error.h"
#include "worker/core/device/device.h"
#include "worker/cuda/kernels.h"

namespace shardstep {
namespace {

/// A function of the driver, as CUDA 4.0 defined it. A driver refuses a request for a version newer
/// than itself, which the toolkit's may be.
template <typename Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 4000, cudaEnableDefault, nullptr);
#else
  // This runtime can only ask at its own version. A symbol with no suffix is the first version.
  if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY)) function = dlsym(driver, name);
#endif
  return reinterpret_cast<Function*>(function);
}

/// Runs `call` on a device. A thread's current context is shared with torch, so it is put back.
/// cudaSetDevice() cannot do that: for a thread that had none, it would make one on device 0.
template <typename Call>
cudaError_t on_device(int index, Call call) {
  static auto* const get_context = driver_function<CUresult(CUcontext*)>("cuCtxGetCurrent");
  static auto* const set_context = driver_function<CUresult(CUcontext)>("cuCtxSetCurrent");
  if (get_context == nullptr || set_context == nullptr) return cudaErrorInsufficientDriver;
  CUcontext previous = nullptr;
  get_context(&previous);
  cudaError_t status = cudaSetDevice(index);
  if (status == cudaSuccess) status = call();
  if (previous != nullptr) set_context(previous);
  return status;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {
    check("opening it", [] { return cudaSuccess; });
  }

  Bytes allocate(size_t size) override {
    void* data = nullptr;
    check("allocating " + format_bytes(size), [&] { return cudaMalloc(&data, size); });
    return {own(data, cudaFree), data, size};
  }

  Bytes allocate_pinned(size_t size) override {
    void* data = nullptr;
    check("pinning " + format_bytes(size) + " of host memory",
          [&] { return cudaHostAlloc(&data, size, cudaHostAllocMapped); });
    return {own(data, cudaFreeHost), data, size};
  }

  std::shared_ptr<void> make_stream() override {
    cudaStream_t stream = nullptr;
    check("making a stream", [&] {
      // At the highest priority, or backward's kernels would keep the small ones here waiting.
      int lowest = 0;
      int highest = 0;
      cudaDeviceGetStreamPriorityRange(&lowest, &highest);
      return cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest);
    });
    return own(stream, cudaStreamDestroy);
  }

  Event record(Stream stream) override {
    Event event;
    check("recording an event", [&] {
      // A blocking wait sleeps, where the default would spin on a core that training needs.
      cudaEvent_t handle = nullptr;
      const cudaError_t status =
          cudaEventCreateWithFlags(&handle, cudaEventDisableTiming | cudaEventBlockingSync);
      if (status != cudaSuccess) return status;
      event = own(handle, cudaEventDestroy);
      return cudaEventRecord(handle, native(stream));
    });
    return event;
  }

  void wait(Stream stream, const Event& event, const char* purpose) override {
    check("waiting for ", purpose,
          [&] { return cudaStreamWaitEvent(native(stream), native(event), 0); });
  }

  void wait_on_host(const Event& event, const char* purpose) override {
    check("waiting for ", purpose, [&] { return cudaEventSynchronize(native(event)); });
  }

  void copy(Stream stream, void* to, const void* from, size_t size) override {
    check("copying",
          [&] { return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, native(stream)); });
  }

  void pack(Stream stream, std::span<const ElementRun> runs, void* flat, uint64_t* alarm) override {
    check("packing",
          [&] { return cuda::launch_pack(native(stream), runs.data(), runs.size(), flat, alarm); });
  }

  void unpack(Stream stream, std::span<const ElementRun> runs, const void* flat) override {
    check("unpacking",
          [&] { return cuda::launch_unpack(native(stream), runs.data(), runs.size(), flat); });
  }

  void quantize(Stream stream, std::span<const QuantizeRun> runs,
                const QuantizeArrays& arrays) override {
    check("quantising",
          [&] { return cuda::launch_quantize(native(stream), runs.data(), runs.size(), arrays); });
  }

 private:
  static cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }
  static cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

  template <typename Handle>
  std::shared_ptr<void> own(Handle* handle, cudaError_t (*destroy)(Handle*)) const {
    return {handle, [index = index_, destroy](Handle* released) {
              on_device(index, [&] { return destroy(released); });
            }};
  }

  template <typename Call>
  void check(std::string_view doing, std::string_view what, Call call) const {
    if (const cudaError_t status = on_device(index_, call); status != cudaSuccess) {
      throw UnavailableError(fmt::format("cuda:{} failed while {}{}: {}.", index_, doing, what,
                                         cudaGetErrorString(status)));
    }
  }

  template <typename Call>
  void check(std::string_view doing, Call call) const {
    check(doing, "", call);
  }

  int index_;
};

}  // namespace

std::optional<std::string> why_no_cuda() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "this host has no NVIDIA driver";
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver supports CUDA {}, and Shardstep was built with CUDA {}",
                       driver / 1000, CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess) return cudaGetErrorString(status);
  return std::nullopt;
}

std::shared_ptr<Device> open_cuda_device(int index) {
  if (const auto why = why_no_cuda()) {
    throw UnavailableError(fmt::format("cannot use cuda:{}: {}.", index, *why));
  }
  return std::make_shared<CudaDevice>(index);
}

}  // namespace shardstep
