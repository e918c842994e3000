#include "calibrate/joint_file.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>
#include "base/json.h"
#include "io/shape.h"
#include "models/tensor_names.h"

namespace shardpress {

JointFile::JointFile(const Cluster& cluster, const Path& path) : cluster_(cluster) {
  cluster.together([&] {
    if (cluster.is_root()) file_.emplace(path);
  });
}

void JointFile::add(std::string name, std::vector<Index> shape, Values values) {
  const std::scoped_lock lock(mutex_);
  waiting_.push_back({std::move(name), std::move(shape), std::move(values), cluster_.rank()});
}

std::vector<JointFile::Dataset> JointFile::take_all() {
  Json own = Json::array();
  for (const Dataset& each : waiting_) own.push_back({each.name, each.shape, each.values.index()});
  const std::vector<std::string> lists = cluster_.gather_text(own.dump());
  const std::array<Values, 3> empty{std::vector<float>(), std::vector<double>(),
                                    std::vector<std::uint8_t>()};
  std::vector<Dataset> all = std::exchange(waiting_, {});
  for (int rank = 0; rank < cluster_.size(); ++rank) {
    if (rank == cluster_.rank()) continue;
    for (const Json& entry : Json::parse(lists[rank]))
      all.push_back({entry.at(0), entry.at(1), empty.at(entry.at(2)), rank});
  }
  std::ranges::sort(all, comes_before, &Dataset::name);
  return all;
}

void JointFile::flush() {
  for (Dataset& dataset : take_all()) {
    const auto write = [&]<class T>(std::vector<T> values) {
      Messages messages;
      if (cluster_.is_root() && dataset.owner != 0) {
        values.resize(elements_of(dataset.shape));
        messages.receives.push_back({dataset.owner, std::as_writable_bytes(std::span(values))});
      } else if (!cluster_.is_root() && dataset.owner == cluster_.rank()) {
        messages.sends.push_back({0, std::as_writable_bytes(std::span(values))});
      }
      cluster_.exchange(messages)();
      cluster_.together([&] {
        if (file_) file_->write<T>(dataset.name, dataset.shape, values);
      });
    };
    std::visit(write, std::move(dataset.values));
  }
}

FileRecord JointFile::commit() {
  flush();
  return cluster_.agreed([&] { return file_ ? file_->commit() : FileRecord(); });
}

void append_datasets(const Path& part, Hdf5Writer& whole) {
  const Hdf5Reader reader(part);
  std::vector<Hdf5Entry> entries = reader.datasets();
  std::ranges::sort(entries, comes_before, &Hdf5Entry::name);
  for (const auto& [name, type] : entries) {
    const Hdf5Dataset dataset = reader.open(name);
    std::vector<Range> all;
    for (const Index size : dataset.shape()) all.push_back({0, size});
    if (type.kind == Hdf5Kind::kInteger) {
      whole.write<std::uint8_t>(name, dataset.shape(), dataset.read<std::uint8_t>(all));
    } else if (type.bytes == sizeof(float)) {
      whole.write<float>(name, dataset.shape(), dataset.read<float>(all));
    } else {
      whole.write<double>(name, dataset.shape(), dataset.read<double>(all));
    }
  }
}

}  // namespace shardpress
