#pragma once

// Saving and loading tensors. Nothing here needs MPI to be set up. Every failure is a
// std::runtime_error whose message names the file, the cause and the remedy.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardpress {

struct Tensor {
  std::string name;
  /// The type as safetensors spells it: "BF16", "F32", "I8", "F8_E4M3" and so on.
  std::string dtype;
  std::vector<std::int64_t> shape;
  /// The elements, row-major and little-endian.
  std::vector<std::byte> bytes;
};

/// The flags of `shardpress convert`.
struct SaveOptions {
  /// "hf", "sparse-bitmask" or "sparse-24-bitmask"; for a model also "compressed-tensors".
  std::string format = "hf";
  /// Modules that a sparse format leaves as they are: whole paths, or "re:" and an expression.
  std::vector<std::string> ignore;
  /// The most bytes in one shard. Only `save_model` uses it.
  std::int64_t max_shard_bytes = 5'000'000'000;
  bool overwrite = false;
};

/// Writes one safetensors file. "hf" stores the tensors as they are. The sparse formats mask each
/// matrix of F32, BF16, F16, F8_E4M3 or I8 whose name ends in ".weight".
void save_tensors(std::span<const Tensor> tensors, const std::filesystem::path& file,
                  const SaveOptions& options = {});

/// Writes a model's folder, as `shardpress convert` would from a checkpoint of these tensors and
/// this text of a config.json.
void save_model(std::span<const Tensor> tensors, const std::string& config,
                const std::filesystem::path& folder, const SaveOptions& options = {});

/// The tensors of a file or a model's folder, in the order of their names. Each is read, and
/// decompressed, only when it is asked for. Several threads may read at once.
///
/// Only a config.json says how to dequantize weights. A file with none beside it gives their codes
/// and scales as they are stored.
class TensorReader {
 public:
  class Iterator {
   public:
    using value_type = Tensor;
    using difference_type = std::ptrdiff_t;

    [[nodiscard]] Tensor operator*() const { return reader_->read(reader_->names()[position_]); }
    Iterator& operator++() {
      ++position_;
      return *this;
    }
    void operator++(int) { ++position_; }
    [[nodiscard]] bool operator==(std::default_sentinel_t) const {
      return position_ == reader_->names().size();
    }

   private:
    friend TensorReader;
    explicit Iterator(const TensorReader* reader) : reader_(reader) {}

    const TensorReader* reader_;
    std::size_t position_ = 0;
  };

  /// Reads and checks the headers.
  explicit TensorReader(const std::filesystem::path& path);

  /// The tensor names of the dense model: without scales, masks and the like.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] Tensor read(const std::string& name) const;

  [[nodiscard]] Iterator begin() const { return Iterator(this); }
  [[nodiscard]] std::default_sentinel_t end() const { return {}; }

 private:
  struct Source;

  std::shared_ptr<const Source> source_;
  std::vector<std::string> names_;
};

}  // namespace shardpress
