#pragma once

// Activation statistics in HDF5. docs/statistics.md has the layout.

#include <functional>

#include "calibrate/joint_file.h"
#include "io/hdf5.h"
#include "methods/method.h"
#include "runtime/executor.h"
#include "runtime/routing.h"

namespace shardpress {

/// The largest magnitudes that enter a block's KV cache.
struct CacheRange {
  float keys;
  float values;
};

/// The samples that statistics were taken from, and how.
struct Provenance {
  Index samples = 0;
  Index tokens = 0;
  /// See `checksum_of`.
  std::string data_checksum;
  /// The job's `calibration.inputs`.
  std::string inputs;
  bool smoothed = false;
  Index held_out = 0;
  std::string precision;
  std::string device;
  /// See `CompressContext::tokens`.
  Index distinct_tokens = 0;
};

/// Collective. A checksum of the config, and of the weights that statistics depend on.
[[nodiscard]] std::string fingerprint_of(const Cluster& cluster, const StoredModel& model);

/// Collective. Sets the attributes of a file of statistics, which is null on all ranks but one.
void describe_statistics(const Cluster& cluster, const StoredModel& model,
                         const Provenance& provenance, Hdf5Writer* file);

/// Writes the datasets of some blocks. Everything is collective, and rank 0 writes.
class StatisticsWriter {
 public:
  StatisticsWriter(const Cluster& cluster, const Path& path, bool with_hessians)
      : is_root_(cluster.is_root()), with_hessians_(with_hessians), file_(cluster, path) {}

  /// For an expert, this involves its own rank alone, and the rest is left to `flush`.
  void write(Worker worker, const BlockSpec& block, const Site& site,
             const InputStatistics& inputs);
  void write(const BlockSpec& block, CacheRange range);
  void write(const BlockSpec& block, const Routing& routing);
  void flush() { file_.flush(); }
  [[nodiscard]] FileRecord commit() { return file_.commit(); }

 private:
  void add(const Site& site, const InputStatistics& inputs);

  bool is_root_;
  bool with_hessians_;
  JointFile file_;
};

/// Every rank reads for itself. All failures are `InputError`s.
class SavedStatistics {
 public:
  /// Refuses statistics that cannot stand in for a forward pass of this method through a model of
  /// these shapes.
  SavedStatistics(Path path, const StoredModel& model, const Method& method);

  /// Tells whether a file has the statistics of the site whose first layer a module is.
  [[nodiscard]] static std::function<bool(const std::string& module)> sites_in(const Path& path);

  [[nodiscard]] const Provenance& provenance() const { return provenance_; }
  /// Collective. Refuses a model whose config or tensors differ, and says which.
  void check_model(const Cluster& cluster, const StoredModel& model) const;

  [[nodiscard]] std::vector<FeatureStatistic> features(const Site& site) const;
  /// Collective.
  [[nodiscard]] InputStatistics read(Worker worker, const Site& site, bool with_hessian) const;
  [[nodiscard]] CacheRange cache_range(const BlockSpec& block) const;
  /// A routing that has only the counts of the experts' tokens.
  [[nodiscard]] Routing routing(const BlockSpec& block) const;

 private:
  void read_provenance();
  [[nodiscard]] std::string text(const std::string& attribute) const;
  [[nodiscard]] Index integer(const std::string& attribute) const;
  void compare_fingerprint(const std::string& section, const Json& own) const;

  Path path_;
  Hdf5Reader file_;
  Provenance provenance_;
};

}  // namespace shardpress
