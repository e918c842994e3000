#pragma once

#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/file.h"
#include "io/shape.h"

namespace shardpress {

struct StoredTensor : TensorSpec {
  /// Bytes from the start of the file to the tensor's data.
  Index offset = 0;
};

/// A header that has been read and counted. Parsing it takes many times the memory and the time.
class SafetensorsHeader {
 public:
  /// Throws `InputError`.
  explicit SafetensorsHeader(const InputFile& file);

  [[nodiscard]] Index bytes() const { return std::ssize(text_); }
  [[nodiscard]] Index tensor_count() const { return tensor_count_; }
  /// The tensors, in the order of their data, which must fill the file exactly.
  /// Throws `InputError`.
  [[nodiscard]] std::vector<StoredTensor> parse() const;

 private:
  std::string file_;
  Index file_bytes_;
  std::string text_;
  Index tensor_count_;
};

/// The bytes that come before the data, for tensors that will follow in this order.
/// An empty `framework` leaves out the metadata.
[[nodiscard]] std::string make_safetensors_header(const std::vector<TensorSpec>& tensors,
                                                  std::string_view framework = "pt");

/// The order that aligns every tensor to its element: wider types first, then by name.
[[nodiscard]] bool is_stored_before(const TensorSpec& a, const TensorSpec& b);

}  // namespace shardpress
