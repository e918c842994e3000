#include "stream/streamed_compression.h"

#include <bit>
#include <ranges>
#include <set>

#include "device/cpu/cpu_backend.h"
#include "stream/expert_assembler.h"
#include "stream/shard_assembler.h"
#include "stream/work.h"

namespace shardpress {
namespace {

constexpr Index kPieceWeights = Index{1} << 20;
// What a rank's threads may hold at once, unless one piece is larger.
constexpr Index kWeightsInFlight = Index{12} << 20;
// The ranks vote this often, so that one's failure soon stops the others.
constexpr Index kWeightsPerVote = Index{1} << 29;

struct Layer {
  const LinearSpec* spec;
  std::size_t set;
};

/// Rows of a layer, or elements of a tensor that is carried over.
struct Piece {
  const PlannedShard* shard;
  const PlannedTensor* tensor;
  /// Among the job's layers; negative for a carried tensor.
  Index layer;
  Range range;
  Index weights;
  /// Set if `tensor` is put together from experts.
  const FusedTensor* fused = nullptr;
  /// Then, if the job leaves this one of its parts as it is, that part. The range is whole rows.
  const LogicalTensor* part = nullptr;
};

/// A piece on its way: `weights` until it is compressed, and `parts` from then on.
struct Load {
  std::vector<float> weights;
  TensorPieces parts;
  Tally tally;
};

std::vector<Layer> list_layers(const StreamedJob& job) {
  std::vector<Layer> layers;
  const std::vector<FusedSet>& sets = job.model.inventory().sets;
  for (std::size_t set = 0; set < sets.size(); ++set) {
    for (const LinearSpec& linear : sets[set].layers) {
      if (job.method.changes(linear.module)) layers.push_back({&linear, set});
    }
  }
  return layers;
}

// By name, all that a plan can have the ranks put together from experts.
std::map<std::string, const FusedTensor*> list_fused(const StreamedJob& job) {
  std::map<std::string, const FusedTensor*> tensors;
  for (const FusedMixture& mixture : job.model.logical().mixtures()) {
    for (const FusedTensor& fused : mixture.loadable) tensors.emplace(fused.name, &fused);
  }
  return tensors;
}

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

Index rows_per_piece(const Method& method, const LinearSpec& linear) {
  const Index step = linear.transposed ? linear.rows : independent_rows(method, linear);
  return std::min(linear.rows, std::max(step, kPieceWeights / linear.columns / step * step));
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

// The largest first, each to the rank that has least. All ranks come to the same result.
std::vector<const PlannedShard*> own_shards(const Cluster& cluster,
                                            const std::vector<const PlannedShard*>& shards) {
  std::vector<std::pair<Index, const PlannedShard*>> sized;
  for (const PlannedShard* shard : shards) {
    // Reading and writing cost about the same, and a computed byte takes as long as several.
    Index cost = 0;
    for (const PlannedTensor& tensor : shard->tensors) {
      cost += tensor.bytes() * (tensor.is_computed() ? 4 : 1);
    }
    sized.emplace_back(-cost, shard);
  }
  std::ranges::stable_sort(sized, {}, [](const auto& entry) { return entry.first; });
  std::vector<Index> loads(cluster.size());
  std::vector<const PlannedShard*> own;
  for (const auto& [negated_cost, shard] : sized) {
    const auto least = std::ranges::min_element(loads);
    *least += 1 - negated_cost;
    if (least - loads.begin() == cluster.rank()) own.push_back(shard);
  }
  std::ranges::sort(own, {}, &PlannedShard::number);
  return own;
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
    list_pieces();
    Index total = 0;
    Index largest = kPieceWeights;
    for (const Piece& piece : pieces_) {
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
    for (const Layer& layer : layers_) {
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
      if (!sets.contains(layers_[i].set)) continue;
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

  void list_pieces() {
    std::map<std::string, Index> layer_named;
    for (Index i = 0; i < std::ssize(layers_); ++i) layer_named[layers_[i].spec->weight()] = i;
    for (const PlannedShard* shard : own_shards(context_.cluster, shards_)) {
      for (const PlannedTensor& tensor : shard->tensors) {
        if (!tensor.is_computed()) {
          std::vector<Range> ranges = pieces_of(tensor.shape);
          if (ranges.empty()) ranges.emplace_back();  // Its file may have no other piece.
          for (const Range range : ranges) {
            pieces_.push_back({shard, &tensor, -1, range, range.size()});
          }
        } else if (const auto fused = fused_.find(tensor.name); fused != fused_.end()) {
          list_experts({.shard = shard, .tensor = &tensor, .layer = -1, .fused = fused->second},
                       layer_named);
        } else if (const auto first_part = layer_named.extract(tensor.whole)) {
          list_rows({.shard = shard, .tensor = &tensor, .layer = first_part.mapped()});
        }
      }
    }
  }

  // These three take a piece without its range.
  void list_experts(const Piece& whole, const std::map<std::string, Index>& layer_named) {
    for (const std::string& part : whole.fused->parts()) {
      Piece piece = whole;
      if (const auto layer = layer_named.find(part); layer != layer_named.end()) {
        piece.layer = layer->second;
        list_rows(piece);
      } else {
        piece.part = job_.model.logical().find(part);
        list_part(piece);
      }
    }
  }

  void list_rows(Piece piece) {
    const LinearSpec& linear = *layers_[piece.layer].spec;
    for_each_piece({0, linear.rows}, rows_per_piece(job_.method, linear), [&](Range rows) {
      piece.range = rows;
      piece.weights = rows.size() * linear.columns;
      pieces_.push_back(piece);
    });
  }

  void list_part(Piece piece) {
    const Index step = round_up(kPieceWeights, piece.fused->part_columns());
    for_each_piece({0, piece.part->elements()}, step, [&](Range elements) {
      piece.range = elements;
      piece.weights = elements.size();
      pieces_.push_back(piece);
    });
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
        const Piece& piece = pieces_[next++];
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

  [[nodiscard]] static FloatType type_of(const Piece& piece) {
    return float_type_of(piece.tensor->dtype).value();
  }

  [[nodiscard]] Load read(const Piece& piece) const {
    if (piece.layer >= 0) return {job_.model.read_weights(*layers_[piece.layer].spec, piece.range)};
    Load load;
    if (piece.range.empty()) return load;
    load.parts.emplace(piece.tensor->name,
                       piece.part == nullptr
                           ? read_carried(job_.model, *piece.tensor, piece.range)
                           : job_.model.read_finite(*piece.part, piece.range, type_of(piece)));
    return load;
  }

  void compress(Backend& device, const Piece& piece, Load& load) const {
    if (piece.layer < 0) return;
    const Layer& layer = layers_[piece.layer];
    const LinearSpec& linear = *layer.spec;
    const DataFreeRows rows{
        .linear = linear,
        .first = piece.range.begin,
        .largest_in_set = largest_[layer.set].magnitude,
        .layout = job_.layout_of(linear.module),
        .dense_type = piece.fused != nullptr ? type_of(piece) : job_.model.weight_type(linear)};
    const std::optional<Tally> tally =
        compress_rows(device, job_.method, rows, load.weights, load.parts);
    if (!tally)
      throw too_large_for_type(job_.model.checkpoint().folder(), linear.module, job_.method.type);
    load.tally = *tally;
    load.weights = std::vector<float>();
  }

  void write(const Piece& piece, Load& load, bool ends_shard) {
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

  std::vector<Layer> layers_;
  std::map<std::string, const FusedTensor*> fused_;
  std::vector<Tally> tallies_;
  /// For each fused set.
  std::vector<Largest> largest_;
  /// This rank's, in the order of its files.
  std::vector<Piece> pieces_;

  std::unique_ptr<ShardAssembler> file_;
  ExpertAssembler experts_;
  Tallies tallies_in_file_;
  std::future<std::pair<std::string, FileRecord>> committing_;
  FileRecords records_;
};

}  // namespace

MemoryEstimate streaming_memory(const StreamedJob& job, const Processor& processor, int threads) {
  // Measured: for 16-bit weights that are only rounded, and more if they are scored, decoded or
  // cast.
  constexpr Index kPerWeight = 12;
  constexpr Index kPerCopy = 4;
  Index largest = kPieceWeights;
  Index piece = kPieceWeights * kPerWeight;
  Index device = 0;
  Index waiting = 0;
  for (const Layer& layer : list_layers(job)) {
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
