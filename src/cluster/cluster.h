#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"

namespace shardpress {

/// An error that every rank has thrown alike, so that all can leave in good order.
class AgreedError : public Error {
 public:
  using Error::Error;
};

/// A failure after which the other ranks may never reach a vote, as when they wait for a message
/// from this rank's GPU.
class Fault : public RunError {
 public:
  using RunError::RunError;
};

/// Bytes to send to, or receive from, a rank.
struct Message {
  int peer;
  std::span<std::byte> bytes;
};

/// Messages between one pair of ranks are matched in the order listed.
struct Messages {
  std::vector<Message> sends;
  std::vector<Message> receives;
};

/// Waits for messages under way. Their memory is off limits until it has been called, once.
using Completion = std::function<void()>;

/// The ranks of a job. Every method from `exchange` to `together` is collective.
///
/// There is no floating-point sum here on purpose: its bits would depend on the number of ranks.
class Cluster {
 public:
  /// A single rank, without MPI.
  Cluster();
  /// Joins the MPI job if a launcher started this process, and is a single rank otherwise.
  [[nodiscard]] static Cluster join();
  /// Collective. The ranks of a communicator, as `MPI_Comm_c2f` gives it, where MPI is the
  /// caller's.
  [[nodiscard]] static Cluster on(int communicator);

  /// Collective. The ranks that give the same `part`, in their order here. Their votes take in all
  /// of these ranks, so every part must vote equally often. It must not outlive this.
  [[nodiscard]] Cluster split(int part) const;

  Cluster(Cluster&&) noexcept;
  ~Cluster();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  /// What it was split from, or itself.
  [[nodiscard]] const Cluster& whole() const { return whole_ != nullptr ? *whole_ : *this; }
  [[nodiscard]] int rank_in_whole(int rank) const {
    return whole_ != nullptr ? members_[rank] : rank;
  }
  /// As `MPI_Comm_c2f` gives it. There must be more than one rank.
  [[nodiscard]] int communicator() const;
  /// "rank 3 on node07".
  [[nodiscard]] std::string describe_rank() const;
  [[nodiscard]] static std::string host();
  /// The MPI library's name and version.
  [[nodiscard]] static std::string library();

  [[nodiscard]] Completion exchange(const Messages& messages) const;

  /// Every rank's bytes, indexed by rank, on `root` alone; on every rank if there is no root.
  [[nodiscard]] std::vector<Bytes> gather(std::span<const std::byte> own,
                                          std::optional<int> root = std::nullopt) const;
  [[nodiscard]] std::vector<std::string> gather_text(const std::string& own) const;
  /// Rank 0's text, on every rank.
  [[nodiscard]] std::string from_root(std::string text) const;

  /// Every rank's values, joined in rank order.
  template <class T>
  [[nodiscard]] std::vector<T> concatenate(const std::vector<T>& own) const {
    std::vector<T> all;
    for (const Bytes& part : gather(std::as_bytes(std::span(own)))) {
      const std::size_t before = all.size();
      all.resize(before + part.size() / sizeof(T));
      if (!part.empty()) std::memcpy(all.data() + before, part.data(), part.size());
    }
    return all;
  }

  [[nodiscard]] bool all_equal(const std::string& own) const;
  /// Throws that error on all ranks unless they give the same text.
  void require_equal(const std::string& own, const InputError& error) const;
  [[nodiscard]] std::vector<Index> max(const std::vector<Index>& own) const;
  [[nodiscard]] std::vector<Index> sum(const std::vector<Index>& own) const;

  /// This rank's place among those on its node, from 0.
  [[nodiscard]] int rank_on_node() const;
  /// The ranks that may run on any of this rank's cores, itself included.
  [[nodiscard]] int ranks_sharing_cores() const;

  /// Runs `work`, which must not itself be collective, and votes on the outcome. If it threw on any
  /// rank, all throw the lowest such rank's error as an `AgreedError`; a stop only if there is no
  /// other. A `Fault` passes unvoted.
  void together(const std::function<void()>& work) const;

  /// `together` for work with a result.
  template <class Work>
  [[nodiscard]] auto agreed(const Work& work) const {
    std::optional<decltype(work())> result;
    together([&] { result.emplace(work()); });
    return std::move(*result);
  }

  /// Ends every rank at once, for a failure that the others cannot be told of.
  [[noreturn]] void abort(ExitCode code) const;

 private:
  struct Session;

  explicit Cluster(std::unique_ptr<Session> session);

  std::unique_ptr<Session> session_;
  int rank_ = 0;
  int size_ = 1;
  const Cluster* whole_ = nullptr;
  std::vector<int> members_;
};

}  // namespace shardpress
