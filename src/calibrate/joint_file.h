#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>
#include "cluster/cluster.h"
#include "io/hdf5.h"

namespace shardpress {

/// An HDF5 file that rank 0 writes, and to which any rank can add. Its bytes do not depend on who
/// adds what.
class JointFile {
 public:
  using Values = std::variant<std::vector<float>, std::vector<double>, std::vector<std::uint8_t>>;

  /// Collective.
  JointFile(const Cluster& cluster, const Path& path);

  /// Keeps a dataset in memory for now. Any thread may call it.
  void add(std::string name, std::vector<Index> shape, Values values);
  /// Collective. Writes what the ranks have added, in the order of the names.
  void flush();
  /// Collective. Only rank 0 gets the record.
  [[nodiscard]] FileRecord commit();

 private:
  struct Dataset {
    std::string name;
    std::vector<Index> shape;
    Values values;
    int owner;
  };

  /// Collective. Other ranks' values are empty, and of the right type.
  [[nodiscard]] std::vector<Dataset> take_all();

  const Cluster& cluster_;
  /// On rank 0.
  std::optional<Hdf5Writer> file_;
  std::mutex mutex_;
  std::vector<Dataset> waiting_;
};

/// Adds the datasets of a `JointFile` to another file, one at a time.
void append_datasets(const Path& part, Hdf5Writer& whole);

}  // namespace shardpress
