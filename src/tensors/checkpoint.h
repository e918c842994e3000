#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/fields.h"
#include "io/safetensors.h"
#include "tensors/foreign_files.h"
#include "tensors/locate.h"
#include "tensors/read_ledger.h"

namespace shardpress {

constexpr const char* kConfigName = "config.json";
constexpr const char* kSingleFileName = "model.safetensors";
constexpr const char* kIndexName = "model.safetensors.index.json";
/// The files of Mistral's own format.
constexpr const char* kParamsName = "params.json";
constexpr const char* kConsolidatedName = "consolidated.safetensors";
constexpr const char* kConsolidatedIndexName = "consolidated.safetensors.index.json";

class Checkpoint;

/// Computes a range of the bytes of a tensor that no file holds as they are.
using Derivation = std::function<Bytes(const Checkpoint&, Range)>;

struct SourceTensor : StoredTensor {
  /// For a derived tensor, the file that errors name.
  Path file;
  Derivation derive;
  /// Whether it is derived from something other than the checkpoint's own tensors.
  bool is_opaque = false;
  /// Whether its bytes lie in `file` at `offset`, although it is derived.
  bool is_in_place = false;
};

/// A config.json, and named tensors over one or more files. See also `open_checkpoint`.
/// Several threads may read at once.
class Checkpoint {
 public:
  /// Whether a file that was named itself may lack a config.json; its config is then empty.
  enum class Config { kRequired, kOptionalForFile };

  /// Reads and checks every header. One `InputError` lists all the files that are bad.
  explicit Checkpoint(const ModelLocation& location, Config config = Config::kRequired);
  /// A checkpoint with no tensors yet. A null config is none.
  [[nodiscard]] static Checkpoint in_memory(const Json& config, Path folder = {},
                                            std::set<Path> files = {});
  /// The file of weights, or their index, that a loader would take from a folder.
  [[nodiscard]] static std::optional<Path> find_weights(const Path& folder);
  /// A checkpoint of just the tensors in these files, with no config.
  [[nodiscard]] static Checkpoint of_files(const std::vector<Path>& files);

  /// Lists one more tensor. Throws `InputError` if its name is taken.
  void add_derived(const TensorSpec& spec, const Path& file, Derivation derive);

  void add_lazy(const std::string& name, const LazyTensor& tensor);
  void add_stored(const StoredTensor& tensor, const Path& file);
  /// Lists a tensor that reads from `whole`, which is what the ledger then names. If its bytes
  /// lie there as they are, from `offset` on, they can be prefetched.
  void add_view(const std::string& name, const LazyTensor& view, const SourceTensor& whole,
                std::optional<Index> offset);
  /// Records that a view keeps up to `kTransposingBytes` while it is read.
  void note_transposing() { transposes_ = true; }
  /// Any `Fields` of the earlier config must be out of use.
  void replace_config(const Json& config);

  [[nodiscard]] const Path& folder() const { return folder_; }
  /// The files that the checkpoint's tensors come from.
  [[nodiscard]] const std::set<Path>& files() const { return files_; }
  /// Whether reading it keeps up to `kTransposingBytes`.
  [[nodiscard]] bool transposes() const { return transposes_; }
  /// What reading it leaves out or changes, for people.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }
  void add_note(std::string note) { notes_.push_back(std::move(note)); }
  /// Whether its tensors have other names or shapes than they have in the files.
  [[nodiscard]] bool is_rearranged() const { return is_rearranged_; }
  void note_rearranged() { is_rearranged_ = true; }
  /// Whether it was given as a file, which the config beside it need not describe.
  [[nodiscard]] bool is_named_file() const { return is_named_file_; }
  [[nodiscard]] bool has_config() const { return has_config_; }
  [[nodiscard]] const Json& config_json() const { return *config_; }
  [[nodiscard]] Fields config() const { return {*config_, folder_ / kConfigName}; }
  [[nodiscard]] const std::map<std::string, SourceTensor>& tensors() const { return tensors_; }
  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }

  /// Throws `InputError` if there is no such tensor.
  [[nodiscard]] const SourceTensor& tensor(const std::string& name) const;
  /// Throws `InputError` unless the tensor exists with this shape and this type; with no `dtype`,
  /// one of the float types.
  void expect(const std::string& name, const std::vector<Index>& shape,
              std::optional<DType> dtype = std::nullopt) const;

  /// Tells a reader of the named tensor whether it transposes, and how to read it untransposed.
  void add_shortcut(const std::string& name, LazyTensor& reader) const;
  /// The tensor that a name in the ledger of reads stands for; null if there is none.
  [[nodiscard]] const SourceTensor* find_read(const std::string& name) const;

  /// A range of a tensor's bytes.
  [[nodiscard]] Bytes read(const SourceTensor& tensor, Range bytes) const;
  /// A range of a tensor, seen as values of the type `T`.
  template <class T>
  [[nodiscard]] std::vector<T> read_as(const SourceTensor& tensor, Range values) const {
    const Bytes bytes = read(tensor, values.scaled(sizeof(T)));
    std::vector<T> result(values.size());
    if (!bytes.empty()) std::memcpy(result.data(), bytes.data(), bytes.size());
    return result;
  }
  /// A range of a float tensor's elements, rounded to `cast` if given. Throws `InputError` at a
  /// value that is not finite.
  [[nodiscard]] std::vector<float> read_floats(const SourceTensor& tensor, Range elements,
                                               std::optional<FloatType> cast = std::nullopt) const;
  void prefetch(const SourceTensor& tensor, Range bytes) const;

  /// Hashes all later reads into the ledger. No other thread may be reading meanwhile.
  void note_reads_in(std::shared_ptr<ReadLedger> ledger) const {
    reading_->ledger = std::move(ledger);
  }
  /// The bytes of tensor data read so far.
  [[nodiscard]] Index bytes_read() const { return reading_->bytes; }
  /// The bytes that the calling thread has read, of any checkpoint.
  [[nodiscard]] static Index bytes_read_by_thread();

 private:
  struct Reading {
    std::shared_ptr<LastOpenFile> file = std::make_shared<LastOpenFile>();
    std::atomic<Index> bytes = 0;
    std::shared_ptr<ReadLedger> ledger;
  };

  Checkpoint() = default;
  void add_files(const std::vector<Path>& files);
  void add_indexed_files(const Path& index);
  void insert(const SourceTensor& tensor);

  Path folder_;
  std::set<Path> files_;
  bool transposes_ = false;
  bool is_rearranged_ = false;
  bool is_named_file_ = false;
  bool has_config_ = false;
  std::shared_ptr<const Json> config_;
  std::map<std::string, SourceTensor> tensors_;
  std::map<std::string, SourceTensor> turned_;
  std::vector<std::string> notes_;
  std::unique_ptr<Reading> reading_ = std::make_unique<Reading>();
};

/// Throws `InputError` if the user named one file of several. An output of it would have the whole
/// model's config, and a loader would invent the other weights.
void refuse_one_shard(const ModelLocation& input);

}  // namespace shardpress
