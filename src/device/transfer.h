#pragma once

// Large copies between the host and a device, which overlap the device's other work. Where the back
// end works in host memory, nothing is copied.

#include "device/buffer.h"

namespace shardpress {

/// Pinned host memory for asynchronous copies. Its destructor waits for the last of them.
class PinnedBuffer {
 public:
  PinnedBuffer() = default;
  PinnedBuffer(Backend& device, Index bytes);

  [[nodiscard]] std::span<std::byte> bytes() const;

  /// `Backend::start_upload` and `Backend::start_download`, for the first bytes of this buffer.
  Mark start_upload(std::span<std::byte> to, const Mark& after);
  Mark start_download(std::span<const std::byte> from, const Mark& after);

 private:
  struct Release {
    Backend* device;
    Index size;
    Mark last_transfer;
    void operator()(std::byte* memory) const noexcept;
  };

  std::unique_ptr<std::byte, Release> memory_;
};

/// An asynchronous upload of floats into a device buffer, which must outlive this object.
class Inbound {
 public:
  Inbound(Backend& device, const Buffer<float>& target);

  /// The host memory to fill, on any thread, before calling `send`.
  [[nodiscard]] std::span<float> values() const;
  /// Starts the upload. Later operations wait for it; it waits only for those before construction.
  void send();

 private:
  std::span<float> target_;
  PinnedBuffer staged_;
  Mark target_exists_;
};

/// An asynchronous download of bytes to the host.
class Outbound {
 public:
  explicit Outbound(Bytes arrived) : arrived_(std::move(arrived)) {}
  /// Downloads `source` as the operations queued so far will leave it.
  Outbound(Backend& device, Buffer<std::byte> source);

  /// Waits for the download. The bytes live as long as this object, and any thread may read them.
  [[nodiscard]] std::span<const std::byte> bytes();

 private:
  Bytes arrived_;
  Buffer<std::byte> source_;
  PinnedBuffer staged_;
  Mark arrival_;
};

}  // namespace shardpress
