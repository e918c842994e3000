#include "run/imatrix.h"

#include <nlohmann/json.hpp>

#include "formats/gguf/tensor_table.h"
#include "io/gguf_file.h"
#include "io/tensor_file.h"

namespace shardpress {

namespace {

struct InputSource {
  /// The first layer that reads the input, under which the statistics have it.
  std::string module;
  double tokens;
};

// By the name of each layer's weight.
std::map<std::string, InputSource> find_inputs(const Architecture& model, const Hdf5Reader& file,
                                               double tokens) {
  std::map<std::string, InputSource> inputs;
  const auto add = [&](const BlockSpec& block, double count) {
    for (const Site& site : block.sites) {
      for (const LinearSpec& linear : site.linears)
        inputs[linear.weight()] = {site.linears.front().module, count};
    }
  };
  for (const BlockSpec& block : model.blocks) {
    add(block, tokens);
    const Index experts = std::ssize(block.experts());
    if (experts == 0) continue;
    const std::vector counts = file.read<double>("tokens/" + block.name(), {experts, 2});
    for (Index i = 0; i < experts; ++i) add(block.experts()[i], counts[2 * i] + counts[2 * i + 1]);
  }
  return inputs;
}

}  // namespace

void write_imatrix(const StoredModel& model, const Path& statistics, const Provenance& provenance,
                   const Path& output) {
  const Hdf5Reader file(statistics);
  const std::map inputs = find_inputs(model.architecture(), file, real(provenance.tokens));
  std::vector<GgufEntry> entries = list_gguf_entries(
      gguf_architecture_of(model.checkpoint().config()), model.architecture(), statistics);
  std::erase_if(entries, [&](const GgufEntry& entry) {
    return !entry.is_matrix() || entry.is_latent() || !inputs.contains(entry.parts.front());
  });
  std::vector<GgufTensor> listed;
  for (const GgufEntry& entry : entries) {
    for (const auto& [suffix, columns] :
         {std::pair{".in_sum2", entry.shape.back()}, {".counts", 1}}) {
      const std::vector shape{std::ssize(entry.parts), columns};
      listed.push_back({entry.name + suffix, 0, shape, elements_of(shape) * kFloatBytes});
    }
  }
  const Index chunks = provenance.samples - provenance.held_out;
  OutputFile imatrix(output);
  append_text(imatrix,
              make_gguf_header({{"general.type", "imatrix"},
                                {"imatrix.datasets", Json::array({provenance.data_checksum})},
                                {"imatrix.chunk_count", chunks},
                                {"imatrix.chunk_size", provenance.tokens / chunks}},
                               listed));
  const auto pad = [&] {
    imatrix.append(Bytes(round_up(imatrix.size(), kGgufAlignment) - imatrix.size()));
  };
  for (GgufEntry& entry : entries) {
    entry.rows.clear();
    const Index columns = entry.shape.back();
    std::vector<float> counts;
    for (const std::string& part : entry.parts) {
      const auto& [module, tokens] = inputs.at(part);
      const std::vector squares = file.read<double>("inputs/" + module + "/squares", {columns});
      const std::vector<float> sums(squares.begin(), squares.end());
      const LazyTensor row = holding(kF32, {1, columns}, narrow(sums, FloatType::kF32));
      imatrix.append(reordered_for_gguf(entry, row, false).read_rows({0, 1}));
      counts.push_back(static_cast<float>(tokens));
    }
    pad();
    imatrix.append(narrow(counts, FloatType::kF32));
    pad();
  }
  imatrix.commit();
}

}  // namespace shardpress
