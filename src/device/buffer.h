#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"

namespace shardpress {

/// An array in a back end's memory.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  /// Leaves the values uninitialized.
  Buffer(Backend& device, Index size)
      : memory_(static_cast<T*>(device.allocate(size * static_cast<Index>(sizeof(T)))),
                Release{&device}),
        size_(size) {}
  Buffer(Backend& device, const std::vector<T>& values) : Buffer(device, std::ssize(values)) {
    device.upload(std::as_bytes(std::span(values)), data());
  }

  /// May be null if the buffer is empty.
  [[nodiscard]] T* data() const { return memory_.get(); }
  [[nodiscard]] Index size() const { return memory_ ? size_ : 0; }
  [[nodiscard]] std::span<T> span() const { return {data(), static_cast<std::size_t>(size())}; }

  [[nodiscard]] std::vector<T> download() const {
    std::vector<T> values(size());
    if (size() > 0) {
      memory_.get_deleter().device->download(data(), std::as_writable_bytes(std::span(values)));
    }
    return values;
  }

 private:
  struct Release {
    Backend* device;
    void operator()(T* memory) const noexcept { device->release(memory); }
  };

  std::unique_ptr<T, Release> memory_;
  Index size_ = 0;
};

/// The start of a buffer as a matrix without padding.
inline Matrix dense_view(const Buffer<float>& buffer, Index rows, Index columns) {
  return {buffer.data(), rows, columns, columns};
}

/// The start of a buffer as a matrix with `padded_stride`.
inline Matrix padded_view(const Buffer<float>& buffer, Index rows, Index columns) {
  return {buffer.data(), rows, columns, padded_stride(columns)};
}

/// A buffer large enough for any `padded_view` of at most this shape.
inline Buffer<float> padded_buffer(Backend& device, Index rows, Index columns) {
  return {device, rows * padded_stride(columns)};
}

/// A matrix with `padded_stride` and its own memory, so that its tiles are aligned alike on every
/// rank.
class PaddedMatrix {
 public:
  PaddedMatrix() = default;
  /// Leaves the values uninitialized.
  PaddedMatrix(Backend& device, Index rows, Index columns)
      : values_(padded_buffer(device, rows, columns)), view_(padded_view(values_, rows, columns)) {}

  /// Takes a `padded_buffer` of this shape.
  PaddedMatrix(Buffer<float> values, Index rows, Index columns)
      : values_(std::move(values)), view_(padded_view(values_, rows, columns)) {}

  [[nodiscard]] Matrix view() const { return view_; }

 private:
  Buffer<float> values_;
  Matrix view_;
};

/// `padded_view` and `padded_buffer` for operands.
inline Operand padded_view(const Buffer<std::byte>& buffer, Index rows, Index columns,
                           Precision precision) {
  return {buffer.data(), rows, columns, padded_stride(columns), precision};
}
inline Buffer<std::byte> padded_buffer(Backend& device, Index rows, Index columns,
                                       Precision precision) {
  return {device, padded_bytes(rows, columns, precision)};
}

}  // namespace shardpress
