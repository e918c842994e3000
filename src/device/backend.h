#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cluster/cluster.h"
#include "device/operand.h"

namespace shardpress {

struct Kernel;

/// c = alpha * a * b + beta * c, with a and b in one precision. With `beta == 0`, c is not read.
struct Gemm {
  Operand a;
  Operand b;
  Matrix c;
  bool transpose_a = false;
  bool transpose_b = false;
  float alpha = 1;
  float beta = 0;
};

/// Causal attention for consecutive query heads. All matrices are [heads * head_size, tokens].
struct Attention {
  Matrix queries;
  Matrix keys;
  Matrix values;
  /// Its precision is that of the products inside, too.
  Operand output;
  /// The token columns of each sample.
  std::span<const Range> samples;
  Index head_size;
  /// Query head h uses key-value head (h + first_in_group) / group_size.
  Index group_size;
  Index first_in_group;
  /// How many tokens a query sees, itself included; 0 for no limit.
  Index window;
  float score_scale;
  /// The size of a head of the values, and of the output.
  Index value_size = head_size;
};

/// The sizes in which a processor works well. They fix the shape of every product and the order of
/// every sum, so they follow from the model and the kind of processor alone.
struct TileSizes {
  /// The rows of weights that are dealt and multiplied together: a multiple of 16.
  Index tile_rows;
  /// The same for a Hessian.
  Index hessian_rows;
  /// Samples are packed into batches of at most this many tokens, or of one sample.
  Index batch_tokens;
  /// The rows of a factor that are dealt together.
  Index panel_rows;
  /// The tallest tile of an expert, which is never shared and so need not be cut small.
  Index expert_rows;
};

/// The bytes of a device that has memory of its own.
struct DeviceMemory {
  Index budget;
  Index used;
  Index peak;
};

/// A point in a back end's work.
class Event {
 public:
  virtual ~Event() = default;
  /// Returns once the point is reached.
  virtual void wait() = 0;
  /// Makes later operations wait for the point, without holding up the host.
  virtual void hold_later_work() = 0;
  /// Both events must come from `Backend::mark`, and have been reached.
  [[nodiscard]] virtual double seconds_since(const Event& earlier) const = 0;
};
using Mark = std::shared_ptr<Event>;

enum class Reduction : std::uint8_t { kSum, kMax };

/// What planning needs to know of a processor, which need not be present.
class Processor {
 public:
  virtual ~Processor() = default;

  /// The kind of processor and the libraries: whatever besides the job decides the output's bytes.
  [[nodiscard]] virtual std::string describe() const = 0;
  [[nodiscard]] virtual TileSizes tile_sizes(Index hidden_size) const = 0;
  /// Products take float32 operands, and these.
  [[nodiscard]] virtual Precision fastest_precision() const = 0;
  /// Nothing if it works in the host's memory.
  [[nodiscard]] virtual std::optional<DeviceMemory> memory() const = 0;
  /// How many tasks `Backend::side_by_side` can run at once.
  [[nodiscard]] virtual int lanes() const { return 1; }

  /// The most that `Backend::cholesky` allocates for itself.
  [[nodiscard]] virtual Index cholesky_bytes(Index size) const = 0;
  /// The same for `attend`. Only the shapes matter, so the matrices need no data.
  [[nodiscard]] virtual Index attention_bytes(const Attention& attention) const = 0;
};

/// All that algorithms know of a processor: memory, dense linear algebra, messages and kernels.
///
/// Operations, allocation and release among them, take effect in the order of the calls, but may
/// return first. An operation's bits may depend on its own arguments' values, shapes, strides and
/// alignment to 256 bytes, but not on the number of threads, nor on the other products, heads or
/// kernel indices in the same call. Only one thread may use a back end, and the tasks that it runs.
class Backend : public Processor {
 public:
  /// Uninitialized memory, aligned to 64 bytes or more.
  [[nodiscard]] virtual void* allocate(Index bytes) = 0;
  virtual void release(void* memory) noexcept = 0;
  /// Gives the system back the host memory that is kept for later allocations.
  virtual void shed_idle_memory() {}
  /// `host` is free for other use on return.
  virtual void upload(std::span<const std::byte> host, void* to) = 0;
  /// Waits for all earlier operations.
  virtual void download(const void* from, std::span<std::byte> host) = 0;
  virtual void copy(std::span<const std::byte> from, void* to) = 0;

  /// The point after all operations so far.
  [[nodiscard]] virtual Mark mark() = 0;
  /// Host memory for the two transfers below. Its release takes effect at once.
  [[nodiscard]] virtual void* allocate_pinned(Index bytes) = 0;
  virtual void release_pinned(void* memory) noexcept = 0;
  /// These start once `after` is reached, and run beside the other operations. Both ends are off
  /// limits until the point that they return.
  [[nodiscard]] virtual Mark start_upload(std::span<const std::byte> pinned, void* to,
                                          const Mark& after) = 0;
  [[nodiscard]] virtual Mark start_download(const void* from, std::span<std::byte> pinned,
                                            const Mark& after) = 0;

  /// Products whose results do not overlap.
  virtual void gemm(std::span<const Gemm> gemms) = 0;
  /// Replaces the lower triangle of a symmetric matrix by L, where L * L' is the matrix, and leaves
  /// the rest undefined. `*failed`, in the back end's memory, becomes 0 only if that succeeded.
  virtual void cholesky(Matrix matrix, std::int32_t* failed) = 0;
  /// Needs no memory of a sample's length squared.
  virtual void attend(const Attention& attention) = 0;
  virtual void launch(const Kernel& kernel) = 0;

  /// Runs `task(i)` for each i below `count`, at most `lanes` at a time. This is for tasks that are
  /// each too small to fill the processor.
  virtual void side_by_side(Index count, int /*lanes*/, const std::function<void(Index)>& task) {
    for (Index i = 0; i < count; ++i) task(i);
  }

  /// Collective. `Cluster::exchange` for messages in this back end's memory.
  [[nodiscard]] virtual Completion exchange(const Messages& messages) = 0;
  /// Collective. Replaces each integer, in this back end's memory, by the ranks' sum or maximum.
  virtual void all_reduce(std::span<Index> values, Reduction reduction) = 0;
};

/// What a rank works with.
struct Worker {
  /// The ranks that share each matrix: all, one group, or this one alone.
  const Cluster& cluster;
  Backend& device;
  /// Of the forward pass's products, and of Hessians.
  Precision precision = Precision::kFloat32;
  /// If the samples are dealt to groups, the rank in each group that has the same rows as this one.
  const Cluster* data_parallel = nullptr;

  [[nodiscard]] int group() const { return data_parallel != nullptr ? data_parallel->rank() : 0; }
  [[nodiscard]] int groups() const { return data_parallel != nullptr ? data_parallel->size() : 1; }
  /// The same rank among those of all groups, which follow each other.
  [[nodiscard]] Worker among_all() const { return {cluster.whole(), device, precision}; }
  [[nodiscard]] Worker among_data_parallel() const { return {*data_parallel, device, precision}; }

  /// `Backend::exchange`, with the peers numbered as in `cluster`.
  [[nodiscard]] Completion exchange(Messages messages) const;
  /// Collective. `Backend::all_reduce` within `cluster`.
  void all_reduce(std::span<Index> values, Reduction reduction) const;
};

/// `Backend::all_reduce` by way of the host's memory.
void all_reduce_on_host(const Cluster& cluster, Backend& device, std::span<Index> values,
                        Reduction reduction);

}  // namespace shardpress
