#include <fmt/format.h>

#include "base/strings.h"
#include "device/cuda/attention.h"
#include "device/cuda/cholesky.h"
#include "device/cuda/deadline.h"
#include "device/cuda/gpu.h"
#include "device/cuda/kernels.h"
#include "device/cuda/links.h"
#include "device/cuda/memory.h"
#include "device/cuda/neighbours.h"
#include "device/cuda/pinned_memory.h"
#include "device/gpu_shapes.h"
#include "device/interface_hash.h"
#include "device/module.h"

namespace shardpress::cuda {
namespace {

Index count_queues(const Gpu& gpu) { return Blas::may_overlap(gpu.generation) ? kGpuQueues : 1; }

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Cluster& cluster, Gpu gpu, const DeviceRequest& request)
      : cluster_(cluster),
        gpu_(std::move(gpu)),
        deadline_(enforce_deadline(cluster.describe_rank(), request.timeout)),
        pool_(gpu_.index, main_),
        pinned_(request.threads),
        ring_(pinned_, main_),
        gemm_queue_(*this, main_, count_queues(gpu_), blas_workspace_bytes(gpu_.generation)),
        cholesky_(*this, gemm_queue_) {}

  ~CudaBackend() override {
    links_.reset();
    const DeviceCall call;
    static_cast<void>(cudaDeviceSynchronize());
  }

  void set_budget(Index bytes) { pool_.set_budget(bytes); }
  /// Collective. Connects the ranks' GPUs, by NCCL or through the host and MPI.
  void connect(bool by_nccl) {
    links_ = by_nccl ? link_by_nccl(cluster_, main_) : link_by_mpi(cluster_, *this);
  }

  [[nodiscard]] std::string describe() const override {
    return fmt::format("{}, {} multiprocessors, {}, {}", gpu_.name, gpu_.multiprocessors,
                       Blas::describe(), Cholesky::describe());
  }
  [[nodiscard]] TileSizes tile_sizes(Index hidden_size) const override {
    return gpu_tile_sizes(hidden_size);
  }
  [[nodiscard]] Precision fastest_precision() const override { return Precision::kBfloat16; }

  [[nodiscard]] std::optional<DeviceMemory> memory() const override { return pool_.usage(); }
  void* allocate(Index bytes) override { return pool_.allocate(bytes); }
  void release(void* memory) noexcept override { pool_.release(memory); }
  void upload(std::span<const std::byte> host, void* to) override { ring_.upload(host, to); }
  void download(const void* from, std::span<std::byte> host) override {
    main_.copy(host.data(), from, host.size(), cudaMemcpyDeviceToHost);
    main_.wait();
  }
  void copy(std::span<const std::byte> from, void* to) override {
    main_.copy(to, from.data(), from.size(), cudaMemcpyDeviceToDevice);
  }

  Mark mark() override { return main_.mark(main_); }
  void* allocate_pinned(Index bytes) override { return pinned_.allocate(bytes); }
  void release_pinned(void* memory) noexcept override { pinned_.release(memory); }
  Mark start_upload(std::span<const std::byte> pinned, void* to, const Mark& after) override {
    uploads_.follow(*after);
    uploads_.copy(to, pinned.data(), pinned.size(), cudaMemcpyHostToDevice);
    return uploads_.mark(main_);
  }
  Mark start_download(const void* from, std::span<std::byte> pinned, const Mark& after) override {
    downloads_.follow(*after);
    downloads_.copy(pinned.data(), from, pinned.size(), cudaMemcpyDeviceToHost);
    return downloads_.mark(main_);
  }

  void gemm(std::span<const Gemm> gemms) override { gemm_queue_.gemm(gemms); }
  void repeat_gemm(const Gemm& first, Repeats repeats) override {
    cuda::repeat_gemm(first, repeats, main_.get());
  }
  void cholesky(Matrix matrix, std::int32_t* failed) override {
    cholesky_.factor(std::array{Factorization{matrix, failed}});
  }
  void cholesky_all(std::span<const Factorization> problems) override {
    cholesky_.factor(problems);
  }
  void attend(const Attention& attention) override { cuda::attend(attention, *this, gemm_queue_); }
  void launch(const Kernel& kernel) override { cuda::launch(kernel, main_.get()); }
  void launch_all(const std::vector<Kernel>& kernels) override {
    cuda::launch_all(kernels, main_.get());
  }

  [[nodiscard]] Index cholesky_bytes(Index size) const override {
    return cholesky_.device_bytes(size);
  }
  [[nodiscard]] Index attention_bytes(const Attention& attention) const override {
    return gpu_attention_bytes(attention);
  }

  Completion exchange(const Messages& messages) override {
    if (cluster_.size() == 1 && messages.sends.empty()) return [] {};
    return links().exchange(messages);
  }
  void join_group(const Cluster& group) override {
    links().join_group(group);
    try_broadcast({group, *this});
  }
  Completion broadcast(const Cluster& ranks, std::span<const Broadcast> shares) override {
    Completion completion = links().broadcast(ranks, shares);
    return completion ? completion : Backend::broadcast(ranks, shares);
  }
  void all_reduce(std::span<Index> values, Reduction reduction) override {
    links().all_reduce(values, reduction);
  }

 private:
  // A lone rank starts NCCL only for the self-test.
  Links& links() {
    if (!links_) connect(true);
    return *links_;
  }

  const Cluster& cluster_;
  Gpu gpu_;
  std::jthread deadline_;
  Queue main_;
  Queue uploads_{Queue::Use::kCopies};
  Queue downloads_{Queue::Use::kCopies};
  DevicePool pool_;
  PinnedPool pinned_;
  UploadRing ring_;
  GemmQueue gemm_queue_;
  Cholesky cholesky_;
  std::unique_ptr<Links> links_;
};

// Returns whether NCCL can link the ranks.
bool prepare_nccl(const Neighbours& neighbours, Log& log) {
  if (neighbours.most_on_card > 1) {
    log.warn(fmt::format(
        "up to {} ranks share a GPU, which NCCL does not allow, so messages go through the host "
        "and MPI; one rank per GPU is faster",
        neighbours.most_on_card));
    return false;
  }
  if (!neighbours.is_walled_in) return true;
  forbid_peer_access();
  log.warn(
      "a node's ranks are shut out of each other's GPUs, so NCCL runs without its direct links; "
      "for full speed, give srun --gres-flags=allow-task-sharing, or --gpus-per-node in place of "
      "--gpus-per-task");
  return true;
}

Backend* open(const Cluster& cluster, const DeviceRequest& request, Log& log) {
  const int index = choose_gpu(cluster);
  const Gpu gpu = cluster.agreed([&] { return take_gpu(index); });
  // Leaked if what follows fails: destroying the back end could wait for ever for another rank.
  CudaBackend* backend =
      cluster.agreed([&] { return std::make_unique<CudaBackend>(cluster, gpu, request); })
          .release();

  const Neighbours neighbours = meet_neighbours(cluster, gpu);
  const bool by_nccl = cluster.size() > 1 && prepare_nccl(neighbours, log);
  if (cluster.size() > 1) backend->connect(by_nccl);
  if (by_nccl) try_links({cluster, *backend});

  // The last tenth is for what the libraries allocate later, and for fragmentation of the pool.
  const Index share = cluster.agreed([&] { return free_bytes() / neighbours.sharers / 10 * 9; });
  const Index available = backend->memory()->used + share;
  const Index budget = std::min(request.memory.value_or(available), available);
  backend->set_budget(budget);
  log.info(fmt::format("rank 0 takes GPU {} of the {} that it sees, and up to {} of its memory{}{}",
                       gpu.index, gpu.visible, format_bytes(budget),
                       budget < request.memory ? ", since no more is free" : "",
                       by_nccl ? "; messages go by NCCL " + describe_nccl() : ""));
  return backend;
}

std::string describe_libraries() {
  return fmt::format("CUDA: {}, {}, {}\nNCCL: {}\n", describe_runtime(), Blas::describe(),
                     Cholesky::describe(), describe_nccl());
}

}  // namespace
}  // namespace shardpress::cuda

extern "C" [[gnu::visibility("default")]] const shardpress::Module shardpress_module{
    shardpress::kInterfaceHash, shardpress::cuda::open, shardpress::cuda::describe_libraries};
