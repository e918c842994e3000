#include "runtime/snapshot.h"

#include <fmt/format.h>

#include "device/kernels/kernel.h"
#include "io/hdf5.h"

namespace shardpress {
namespace {

constexpr Index kSnapshotVersion = 1;

std::string dataset(const std::string& store, const Batch& batch, std::size_t sample) {
  return fmt::format("{}/{}", store, batch.first_sample + static_cast<Index>(sample));
}

template <class Write>
auto writing(const Write& write) {
  try {
    return write();
  } catch (const RunError& error) {
    throw UnwrittenSnapshot(error);
  }
}

// One sample's values, from each file that has some of its features.
std::vector<float> read_sample(const std::vector<std::pair<Hdf5Reader, SnapshotFile>>& files,
                               const std::string& name, Range features, Index tokens) {
  std::vector<float> values(features.size() * tokens);
  Index found = 0;
  for (const auto& [reader, file] : files) {
    if (!reader.contains(name)) continue;
    const Range rows = file.features.overlap(features);
    std::ranges::copy(
        reader.open(name).read<float>({rows.shifted(-file.features.begin), {0, tokens}}),
        values.begin() + (rows.begin - features.begin) * tokens);
    found += rows.size();
  }
  if (found == features.size()) return values;
  throw std::logic_error("a snapshot lacks features of " + name);
}

}  // namespace

FileRecord write_snapshot(Backend& device, const NamedStores& stores, const SnapshotFile& file) {
  Hdf5Writer writer = writing([&] {
    Hdf5Writer made(file.path);
    made.set_attribute("version", kSnapshotVersion);
    made.set_attribute("first_feature", file.features.begin);
    return made;
  });
  const Index rows = file.features.size();
  for (const auto& [name, store] : stores) {
    for (Index index = 0; rows > 0 && index < std::ssize(store->batches()); ++index) {
      const Batch& batch = store->batches()[index];
      const Operand values = store->read(index);
      for (std::size_t sample = 0; sample < batch.samples.size(); ++sample) {
        const Range tokens = batch.samples[sample];
        const Buffer<float> dense(device, rows * tokens.size());
        device.launch(
            Convert{values.column_range(tokens).floats(), dense_view(dense, rows, tokens.size())});
        const std::vector<float> on_host = dense.download();
        const std::string place = dataset(name, batch, sample);
        writing([&] { writer.write<float>(place, {rows, tokens.size()}, on_host); });
      }
    }
  }
  return writing([&] { return writer.commit(); });
}

void read_snapshot(Backend& device, const std::vector<SnapshotFile>& files, Range features,
                   const NamedStores& stores) {
  std::vector<std::pair<Hdf5Reader, SnapshotFile>> open;
  for (const SnapshotFile& file : files) {
    if (!file.features.overlap(features).empty()) open.emplace_back(file.path, file);
  }
  const Index rows = features.size();
  for (const auto& [name, store] : stores) {
    for (Index index = 0; index < std::ssize(store->batches()); ++index) {
      const Batch& batch = store->batches()[index];
      const Operand values = store->write(index, rows);
      for (std::size_t sample = 0; rows > 0 && sample < batch.samples.size(); ++sample) {
        const Range tokens = batch.samples[sample];
        const Buffer dense(
            device, read_sample(open, dataset(name, batch, sample), features, tokens.size()));
        device.launch(Convert{dense_view(dense, rows, tokens.size()), values.column_range(tokens)});
      }
    }
  }
}

}  // namespace shardpress
