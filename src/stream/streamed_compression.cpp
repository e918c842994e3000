#include "stream/streamed_compression.h"

#include <bit>
#include <ranges>
#include <set>

#include "device/cpu/cpu_backend.h"
#include "stream/shard_assembler.h"
#include "stream/streamed_pieces.h"

namespace shardpress {
namespace {

// The weights that a rank's threads may hold at once, unless one piece is larger.
constexpr Index kWeightsInFlight = Index{12} << 20;
// The ranks vote this often, so that one's failure soon stops the others.
constexpr Index kWeightsPerVote = Index{1} << 29;

/// A piece on its way: `weights` until it is compressed, and `parts` from then on.
struct Load {
  std::vector<float> weights;
  TensorPieces parts;
  Tally tally;
  /// What `weights` were decoded from, if those codes pass through.
  std::optional<QuantizedMatrix> source;
};

// Experts that are stored transposed are read whole, and fused ones are written whole.
Index expert_buffer_bytes(const StreamedJob& job) {
  const LogicalCheckpoint& source = job.model.logical();
  Index reading = 0;
  Index writing = 0;
  for (const FusedMixture& mixture : source.mixtures()) {
    for (const FusedTensor& fused : mixture.stored) {
      const Index bytes = source.find(fused.name)->bytes() / fused.experts;
      if (fused.transposed) reading = std::max(reading, bytes);
    }
    for (const FusedTensor& fused : mixture.loadable) {
      if (fused.transposed || fused.interleaved)
        writing = std::max(writing, fused.expert_elements() * kF32.bits / 8);
    }
  }
  return kTransposedAtOnce * reading + writing;
}

int threads_for(Index largest_piece, int threads) {
  return static_cast<int>(std::clamp<Index>(kWeightsInFlight / largest_piece, 1,
                                            std::min(threads, kMostPipelineThreads)));
}

std::vector<const PlannedShard*> shards_to_make(const StreamedJob& job, const StreamHooks& hooks) {
  std::vector<const PlannedShard*> shards;
  for (const PlannedShard& shard : job.shards | std::views::join) {
    if (!hooks.is_done(shard)) shards.push_back(&shard);
  }
  return shards;
}

class Streamer {
 public:
  Streamer(const HostContext& context, Backend& device, const StreamedJob& job, Path folder,
           const StreamHooks& hooks)
      : context_(context),
        job_(job),
        folder_(std::move(folder)),
        hooks_(hooks),
        shards_(shards_to_make(job, hooks)),
        gpu_(device.memory() ? &device : nullptr),
        layers_(list_layers(job)),
        fused_(list_fused(job)),
        tallies_(layers_.size()) {}

  StreamedResult run() {
    measure_sets();
    pieces_ = list_pieces(job_, layers_, own_shards(context_.cluster, shards_));
    Index total = 0;
    Index largest = kPieceWeights;
    for (const StreamedPiece& piece : pieces_) {
      total += piece.weights;
      largest = std::max(largest, piece.weights);
    }
    threads_ = threads_for(largest, context_.threads);
    const Index votes = context_.cluster.max({total / kWeightsPerVote + 1}).front();
    PassProgress progress(context_.log, "writing", total);
    Range turn;
    Index done = 0;
    for (Index vote = 1; vote <= votes; ++vote) {
      for (turn.begin = turn.end; turn.end < std::ssize(pieces_); ++turn.end) {
        if (vote < votes && done >= total / votes * vote) break;
        done += pieces_[turn.end].weights;
      }
      context_.cluster.together([&] { work_through(turn, progress); });
    }
    return {std::move(records_), gather_outcomes()};
  }

 private:
  // One rank has made each layer, so its error's bits are added to zeros.
  [[nodiscard]] std::vector<LayerOutcome> gather_outcomes() const {
    std::vector<Index> own;
    for (const Tally& tally : tallies_)
      own.insert(own.end(), {tally.zeros, std::bit_cast<Index>(tally.weight_error.value_or(0))});
    const std::vector<Index> all = context_.cluster.sum(own);
    std::vector<LayerOutcome> outcomes;
    outcomes.reserve(layers_.size());
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      outcomes.push_back({.spec = layers_[i].spec,
                          .zeros = all[2 * i],
                          .weight_error = std::bit_cast<double>(all[2 * i + 1])});
    }
    return outcomes;
  }

  struct Largest {
    float magnitude = 0;
    void add(Largest other) { magnitude = std::max(magnitude, other.magnitude); }
  };

  [[nodiscard]] std::set<std::size_t> sets_to_make() const {
    std::set<std::string> weights;
    for (const PlannedShard* shard : shards_) {
      for (const PlannedTensor& tensor : shard->tensors) {
        weights.insert(tensor.whole);
        if (!tensor.is_computed() || !fused_.contains(tensor.name)) continue;
        for (const std::string& part : fused_.at(tensor.name)->parts()) weights.insert(part);
      }
    }
    std::set<std::size_t> sets;
    for (const StreamedLayer& layer : layers_) {
      if (weights.contains(layer.spec->weight())) sets.insert(layer.set);
    }
    return sets;
  }

  // A scale that spans a fused set needs a pass of its own. Pruning never takes the largest weight.
  void measure_sets() {
    std::vector<std::vector<Range>> pieces(layers_.size());
    const std::set<std::size_t> sets = sets_to_make();
    bool any = false;
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const LinearSpec& linear = *layers_[i].spec;
      const Quantization* quantization = job_.method.quantization_of(linear.module);
      if (quantization == nullptr || !quantization->scheme.weights.spans_siblings()) continue;
      if (!sets.contains(layers_[i].set) || job_.method.passed.contains(linear.module)) continue;
      for_each_piece({0, linear.rows}, rows_per_piece(job_.method, linear),
                     [&](Range rows) { pieces[i].push_back(rows.scaled(linear.columns)); });
      any = true;
    }
    largest_.resize(job_.model.inventory().sets.size());
    if (!any) return;
    const std::vector<Largest> found = measure_pieces(
        context_, "finding the largest weights", pieces, [&](Index i, Range weights) {
          const LinearSpec& linear = *layers_[i].spec;
          const Range rows{weights.begin / linear.columns, weights.end / linear.columns};
          return Largest{largest_magnitude(job_.model.read_weights(linear, rows))};
        });
    for (std::size_t i = 0; i < layers_.size(); ++i) largest_[layers_[i].set].add(found[i]);
    hooks_.measured();
  }

  // Starting a thread takes longer than a small piece does, so those go together.
  [[nodiscard]] std::vector<Range> tasks_of(Range turn) const {
    std::vector<Range> tasks;
    Index weights = 0;
    for (Index i = turn.begin; i < turn.end; ++i) {
      if (tasks.empty() || weights + pieces_[i].weights > kPieceWeights) {
        tasks.push_back({i, i});
        weights = 0;
      }
      weights += pieces_[i].weights;
      ++tasks.back().end;
    }
    return tasks;
  }

  // Threads read ahead while this one writes. They also compress, unless there is a GPU, which only
  // this thread may use.
  void work_through(Range turn, PassProgress& progress) {
    const std::vector<Range> tasks = tasks_of(turn);
    const auto produce = [&](Index task) {
      std::vector<Load> loads;
      for (Index i = tasks[task].begin; i < tasks[task].end; ++i) {
        loads.push_back(read(pieces_[i]));
        if (gpu_ == nullptr) compress(*one_core_, pieces_[i], loads.back());
      }
      return loads;
    };
    Index next = turn.begin;
    const auto consume = [&](std::vector<Load> loads) {
      for (Load& each : loads) {
        Load load = std::move(each);  // So that a GPU holds only one at a time.
        const StreamedPiece& piece = pieces_[next++];
        if (gpu_ != nullptr) compress(*gpu_, piece, load);
        write(piece, load, next == std::ssize(pieces_) || pieces_[next].shard != piece.shard);
        progress.advance(piece.weights);
      }
    };
    try {
      pipeline(std::ssize(tasks), threads_, produce, consume);
    } catch (...) {
      if (committing_.valid()) committing_.wait();
      throw;
    }
    finish_commit();
  }

  [[nodiscard]] static FloatType type_of(const StreamedPiece& piece) {
    return float_type_of(piece.tensor->dtype).value();
  }

  [[nodiscard]] Load read(const StreamedPiece& piece) const {
    Load load;
    if (piece.layer >= 0) {
      const LinearSpec& linear = *layers_[piece.layer].spec;
      const bool passes = job_.method.passed.contains(linear.module);
      load.weights =
          job_.model.read_weights(linear, piece.range, passes ? &load.source.emplace() : nullptr);
      return load;
    }
    if (piece.range.empty()) return load;
    load.parts.emplace(piece.tensor->name,
                       piece.part == nullptr
                           ? read_carried(job_.model, *piece.tensor, piece.range)
                           : job_.model.read_finite(*piece.part, piece.range, type_of(piece)));
    return load;
  }

  void compress(Backend& device, const StreamedPiece& piece, Load& load) const {
    if (piece.layer < 0) return;
    const StreamedLayer& layer = layers_[piece.layer];
    const LinearSpec& linear = *layer.spec;
    const DataFreeRows rows{
        .linear = linear,
        .first = piece.range.begin,
        .largest_in_set = largest_[layer.set].magnitude,
        .layout = job_.layout_of(linear.module),
        .dense_type = piece.fused != nullptr ? type_of(piece) : job_.model.weight_type(linear),
        .source = load.source ? &*load.source : nullptr};
    const std::optional<Tally> tally =
        compress_rows(device, job_.method, rows, load.weights, load.parts);
    if (!tally)
      throw too_large_for_type(job_.model.checkpoint().folder(), linear.module, job_.method.type);
    load.tally = *tally;
    load.weights = std::vector<float>();
  }

  void write(const StreamedPiece& piece, Load& load, bool ends_shard) {
    if (!file_) file_ = std::make_unique<ShardAssembler>(*piece.shard, folder_);
    for (auto& [name, part] : load.parts) {
      if (piece.fused != nullptr) {
        experts_.add(*piece.fused, piece.tensor->dtype, part.bytes(), *file_);
      } else if (piece.tensor->origin == Origin::kRanksTransposed) {
        file_->add(name, join_transposed(*piece.tensor, {part.bytes()}));
      } else {
        file_->add(name, part.bytes());
      }
    }
    if (piece.layer >= 0) {
      tallies_[piece.layer].add(load.tally);
      tallies_in_file_[layers_[piece.layer].spec->module].add(load.tally);
    }
    if (!ends_shard) return;
    finish_commit();
    committing_ =
        std::async(std::launch::async, [this, file = std::move(file_), shard = piece.shard,
                                        tallies = std::exchange(tallies_in_file_, {})] {
          const FileRecord record = file->commit();
          hooks_.committed(*shard, record, tallies);
          return std::pair(shard->name, record);
        });
  }

  void finish_commit() {
    if (committing_.valid()) records_.insert(committing_.get());
  }

  const HostContext& context_;
  const StreamedJob& job_;
  Path folder_;
  const StreamHooks& hooks_;
  std::vector<const PlannedShard*> shards_;
  Backend* gpu_;
  const Cluster alone_;
  const std::unique_ptr<Backend> one_core_ = make_cpu_backend(alone_, 1);
  int threads_ = 1;

  std::vector<StreamedLayer> layers_;
  std::map<std::string, const FusedTensor*> fused_;
  std::vector<Tally> tallies_;
  /// The largest magnitude in each fused set.
  std::vector<Largest> largest_;
  /// This rank's pieces, in the order of its files.
  std::vector<StreamedPiece> pieces_;

  std::unique_ptr<ShardAssembler> file_;
  ExpertAssembler experts_;
  Tallies tallies_in_file_;
  std::future<std::pair<std::string, FileRecord>> committing_;
  FileRecords records_;
};

}  // namespace

MemoryEstimate streaming_memory(const StreamedJob& job, const Processor& processor, int threads) {
  // Measured bytes for a 16-bit weight that is only rounded, and more for one that is scored,
  // dequantized or cast.
  constexpr Index kPerWeight = 12;
  constexpr Index kPerCopy = 4;
  Index largest = kPieceWeights;
  Index piece = kPieceWeights * kPerWeight;
  Index device = 0;
  Index waiting = 0;
  for (const StreamedLayer& layer : list_layers(job)) {
    const LinearSpec& linear = *layer.spec;
    const Index rows = rows_per_piece(job.method, linear);
    const bool is_copied = job.method.pruning_of(linear.module) != nullptr || linear.transposed ||
                           job.model.cast() || job.model.layout_of(linear.module) != nullptr ||
                           job.model.weight_type(linear) == FloatType::kF32;
    largest = std::max(largest, rows * linear.columns);
    piece = std::max(piece, rows * linear.columns * (kPerWeight + (is_copied ? kPerCopy : 0)));
    device = std::max(device, data_free_bytes(rows, linear.columns));
    // A layer's scales and zero points wait for the last of its codes.
    if (const Quantization* quantization = job.method.quantization_of(linear.module)) {
      waiting =
          std::max(waiting, linear.rows * quantization->scheme.weights.groups(linear.columns) *
                                (kPerCopy + 1));
    }
  }
  return {.working = processor.memory() ? device : 0,
          .host = threads_for(largest, threads) * piece + waiting + expert_buffer_bytes(job)};
}

StreamedResult stream_shards(const HostContext& context, Backend& device, const StreamedJob& job,
                             const Path& folder, const StreamHooks& hooks) {
  return Streamer(context, device, job, folder, hooks).run();
}

}  // namespace shardpress
