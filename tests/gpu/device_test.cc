// The staging code and the kernels, against the host's results. The same tests run on the test
// device and, where there is one, on a GPU.

#include <cfloat>
#include <cmath>
#include <cstring>
#include <random>

#include "tests/support.h"
#include "worker/core/device/test_device.h"
#include "worker/core/net/gradient_encoder.h"
#include "worker/core/packing/device_packer.h"

namespace shardstep {
namespace {

/// A program's use of a device: it has a stream of its own, and "computes" by copying on it.
class Program {
 public:
  explicit Program(std::shared_ptr<Device> device)
      : device_(std::move(device)), stream_(device_->make_stream()) {}
  ~Program() { finish(); }

  /// A new tensor on the device, whose values are on their way.
  TensorView upload(const TensorView& host) {
    const Bytes source = pinned(size_of(host));
    std::memcpy(source.data(), host.data, source.size());
    const auto memory = std::make_shared<Bytes>(device_->allocate(source.size()));
    device_->copy(stream_.get(), memory->data(), source.data(), source.size());
    TensorView tensor = host;
    tensor.owner = memory;
    tensor.data = memory->data();
    tensor.stream = stream_.get();
    return tensor;
  }

  /// What the tensor holds when the stream gets this far. It is there after finish().
  Bytes read(const TensorView& tensor) {
    Bytes result = pinned(size_of(tensor));
    device_->copy(stream_.get(), result.data(), tensor.data, result.size());
    return result;
  }

  void finish() { device_->wait_on_host(device_->record(stream_.get()), kPurpose); }

  static size_t size_of(const TensorView& t) { return t.elements * dtype_size(t.dtype); }
  static constexpr const char* kPurpose = "the test's own stream";

 private:
  Bytes pinned(size_t size) { return kept_.emplace_back(device_->allocate_pinned(size)); }

  std::shared_ptr<Device> device_;
  std::shared_ptr<void> stream_;
  std::vector<Bytes> kept_;
};

/// Every dtype, cut and packed, with more tensors in a chunk than one launch takes.
JobSpec mixed_model() {
  JobSpec spec = make_spec({30'000, 9000, 9000, 1}, 1, 1);
  spec.tensors[1].dtype = DType::BFloat16;
  spec.tensors[2].dtype = DType::Float16;
  for (int i = 0; i < 40; ++i) spec.tensors.push_back({.shape = {6, 1 + i % 3}});
  for (const DType dtype : wire::EnumValuesDType()) {
    spec.tensors.push_back({.shape = {3, 5}, .dtype = dtype, .kind = TensorKind::Buffer});
  }
  spec.tensors[0].shape = {10, 30, 100};
  return spec;
}

/// Those with several dimensions are stored in reverse order of them.
std::vector<TensorView> random_tensors(const JobSpec& spec, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<TensorView> tensors;
  for (const TensorSpec& tensor : spec.tensors) {
    TensorView& view = tensors.emplace_back(make_host_tensor(tensor.dtype, element_count(tensor)));
    if (tensor.kind == TensorKind::Buffer) {
      std::generate_n(static_cast<uint8_t*>(view.data), Program::size_of(view), std::ref(random));
    } else {
      std::vector<float> values(view.elements);
      for (float& value : values) value = std::normal_distribution<float>()(random);
      write_elements(view, 0, values.size(), DType::Float32, values.data());
    }
    if (tensor.shape.size() == 1) continue;
    view.shape = tensor.shape;
    int64_t stride = 1;
    for (const int64_t size : tensor.shape)
      view.strides.push_back(std::exchange(stride, stride * size));
  }
  return tensors;
}

/// One step's traffic through a DevicePacker, beside the same through a HostPacker.
class Rehearsal {
 public:
  Rehearsal(const std::shared_ptr<Device>& device, uint64_t seed)
      : seed_(seed), program_(device), staged_(std::in_place, placement_, device) {}

  /// What came out differently.
  std::set<std::string> run() {
    push();
    quantize();
    pull();
    read_back();
    return faults_;
  }

 private:
  std::vector<TensorView> upload(const std::vector<TensorView>& tensors) {
    std::vector<TensorView> uploaded;
    uploaded.reserve(tensors.size());
    for (const TensorView& tensor : tensors)
      uploaded.push_back(tensor ? program_.upload(tensor) : tensor);
    return uploaded;
  }

  /// Each chunk with the gaps between its segments, copied when it is sent.
  std::vector<std::string> pack_all(ChunkPacker& packer, std::vector<TensorView> tensors) {
    std::vector<std::string> sent(placement_->chunks().size());
    for (uint32_t chunk = 0; chunk < sent.size(); ++chunk) {
      packer.pack(chunk, 1, tensors, [&](const OutgoingChunk& outgoing) {
        sent[outgoing.chunk].assign(outgoing.payload.at<char>(), outgoing.payload.size());
      });
    }
    tensors.clear();  // As zero_grad() does, with the copies still to run.
    packer.flush();
    return sent;
  }

  /// First with an infinity and a missing gradient, and then without.
  void push() {
    for (const bool spoilt : {true, false}) {
      std::vector<TensorView> gradients = random_tensors(spec_, ++seed_);
      if (spoilt) {
        const float infinity = INFINITY;
        write_elements(gradients[2], 8999, 1, DType::Float32, &infinity);
        gradients[5] = {};
      }
      expect(pack_all(*staged_, upload(gradients)) == pack_all(host_, gradients), "packed values");
      for (uint32_t chunk = 0; chunk < placement_->chunks().size(); ++chunk) {
        const bool has_it = spoilt && chunk == placement_->of_tensor(2).back();
        expect(staged_->non_finite(chunk) == (has_it ? 2 : -1), "the check for infinities");
      }
    }
  }

  /// Three steps, so that an error is fed back, and one that overflowed leaves none.
  void quantize() {
    staged_->quantize_gradients(spec_);
    GradientEncoder encoder(true);
    const std::vector<Chunk>& chunks = placement_->chunks();
    for (const float extreme : {FLT_MAX, INFINITY, 1.0F}) {
      const std::vector<TensorView> gradients = random_tensors(spec_, ++seed_);
      write_elements(gradients[0], 5, 1, DType::Float32, &extreme);
      const std::vector<TensorView> uploaded = upload(gradients);
      std::vector<Bytes> sent(chunks.size());
      for (uint32_t chunk = 0; chunk < chunks.size() && !chunks[chunk].is_buffer; ++chunk) {
        staged_->pack_gradient(chunk, 1, uploaded, [&](const OutgoingChunk& outgoing) {
          sent[outgoing.chunk] = Bytes::copy_of(outgoing.payload.data(), outgoing.payload.size());
        });
        staged_->flush();
        host_.pack(chunk, 1, gradients, [&](const OutgoingChunk& outgoing) {
          const Bytes expected = encoder.quantize(Codec::Int8, chunks[chunk], outgoing, 0);
          expect(std::ranges::equal(std::span(expected.data(), expected.size()),
                                    std::span(sent[chunk].data(), sent[chunk].size())),
                 "quantised values");
        });
      }
      const std::vector<uint32_t> applied(chunks.size(), 1);
      staged_->end_round(applied);
      encoder.end_round(applied);
    }
  }

  void pull() {
    const std::vector<TensorView> old_values = random_tensors(spec_, ++seed_);
    const std::vector<TensorView> expected = random_tensors(spec_, seed_);
    weights_ = upload(old_values);
    const std::vector<Bytes> seen_by_backward = read_all();
    std::vector<TensorView> masters = random_tensors(spec_, ++seed_);
    masters[1] = masters[2] = masters[0];  // Float32 values, which unpacking has to round.
    for (uint32_t chunk = 0; chunk < placement_->chunks().size(); ++chunk) {
      host_.pack(chunk, 1, masters, [&](const OutgoingChunk& outgoing) {
        IncomingChunk incoming{{.chunk = chunk}, outgoing.payload};
        if (chunk == placement_->of_tensor(6).front()) incoming.data.unchanged = {6};
        staged_->unpack(incoming, weights_);
        host_.unpack(incoming, expected);
        last_ = incoming;
      });
    }
    staged_->finish_unpacking();
    const std::vector<Bytes> seen_by_forward = read_all();
    program_.finish();
    expect(same(seen_by_backward, old_values), "the weights that backward saw");
    expect(same(seen_by_forward, expected), "the weights that the next forward saw");
  }

  /// And leaves with an install under way.
  void read_back() {
    const TensorView host = random_tensors(spec_, ++seed_).front();
    const TensorView tensor = program_.upload(host);
    expect(hash_all(staged_->whole_on_host(tensor)) == hash_all(host), "a tensor read back");
    staged_->unpack(last_, weights_);
    staged_->finish_unpacking();
    staged_.reset();
    program_.finish();
  }

  std::vector<Bytes> read_all() {
    std::vector<Bytes> values;
    values.reserve(weights_.size());
    for (const TensorView& tensor : weights_) values.push_back(program_.read(tensor));
    return values;
  }

  static bool same(const std::vector<Bytes>& seen, const std::vector<TensorView>& expected) {
    return std::equal(seen.begin(), seen.end(), expected.begin(), [](auto& bytes, auto& tensor) {
      return std::memcmp(bytes.data(), tensor.data, bytes.size()) == 0;
    });
  }

  void expect(bool holds, const char* what) {
    if (!holds) faults_.insert(what);
  }

  uint64_t seed_;
  JobSpec spec_ = mixed_model();
  std::shared_ptr<const Placement> placement_ = std::make_shared<Placement>(spec_);
  Program program_;
  HostPacker host_{placement_};
  std::vector<TensorView> weights_;
  std::optional<DevicePacker> staged_;
  IncomingChunk last_;
  std::set<std::string> faults_;
};

constexpr uint64_t kSeeds = 20;

std::set<std::string> rehearse_on(const std::shared_ptr<TestDevice>& device, uint64_t seed) {
  std::set<std::string> faults = Rehearsal(device, seed).run();
  if (device->early_releases() > 0) faults.insert("memory was released while in use");
  return faults;
}

TEST(OnTheTestDevice, StagingGivesTheHostsResults) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    EXPECT_THAT(rehearse_on(std::make_shared<TestDevice>(seed), seed), ::testing::IsEmpty())
        << "seed " << seed;
  }
}

TEST(OnTheTestDevice, StagingFailsWithoutAnyOneOfItsWaits) {
  const auto whole = std::make_shared<TestDevice>(0);
  rehearse_on(whole, 0);
  std::set<std::string> purposes = whole->purposes();
  purposes.erase(Program::kPurpose);
  EXPECT_EQ(purposes.size(), 8) << "device_packer.cc has eight waits, and each must be reached";
  for (const std::string& purpose : purposes) {
    bool noticed = false;
    for (uint64_t seed = 0; seed < kSeeds && !noticed; ++seed) {
      noticed = !rehearse_on(std::make_shared<TestDevice>(seed, purpose), seed).empty();
    }
    EXPECT_TRUE(noticed) << "nothing fails without the wait for " << purpose;
  }
}

TEST(OnTheGpu, StagingGivesTheHostsResults) {
  if (const auto why = why_no_cuda()) GTEST_SKIP() << *why;
  for (uint64_t seed = 0; seed < 3; ++seed) {
    EXPECT_THAT(Rehearsal(open_cuda_device(0), seed).run(), ::testing::IsEmpty());
  }
}

}  // namespace
}  // namespace shardstep
