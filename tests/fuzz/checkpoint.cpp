// A model's folder, which is opened and decoded. Sections: config.json; the index, "none" or
// "ranks"; and a line "NAME TYPE EXTENT... [= INTEGER...]" for each tensor, whose data repeats the
// 64-bit integers. With an index, the tensors are dealt in turn to the files "a" and "b". With
// "ranks", two rank files each have all.

#include <array>
#include <sstream>

#include "checkpoint/stored_model.h"
#include "fuzz/fuzz.h"
#include "io/shape.h"

namespace shardpress {
namespace {

constexpr Index kMostElements = 4096;

struct Shard {
  std::vector<TensorSpec> tensors;
  std::string data;

  void put(const std::string& name) const {
    put_file(name, make_safetensors_header(tensors) + data);
  }
};

std::vector<Index> read_integers(std::istream& words) {
  std::vector<Index> integers;
  for (Index each = 0; words >> each;) integers.push_back(each);
  words.clear();
  return integers;
}

void add_tensor(const std::string& line, Shard& shard) {
  if (std::ranges::any_of(line, [](char byte) { return (byte & 0x80) != 0; })) return;
  std::istringstream words(line);
  std::string name;
  std::string word;
  words >> name >> word;
  const TensorSpec tensor{name, dtype_named(word).value_or(kBF16), read_integers(words)};
  if (span_of(tensor.shape) > kMostElements) return;
  words >> word;
  std::vector<Index> integers = read_integers(words);
  if (integers.empty()) integers.push_back(0x3C3C3C3C3C3C3C3C);  // Positive in every type.
  const std::size_t end = shard.data.size() + tensor.bytes();
  while (shard.data.size() < end) {
    shard.data.append(reinterpret_cast<const char*>(integers.data()),
                      integers.size() * sizeof(Index));
  }
  shard.data.resize(end);
  shard.tensors.push_back(tensor);
}

void put_model(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 3);
  const bool has_index = sections[1] != "none" && sections[1] != "ranks";
  std::array<Shard, 2> shards;
  std::size_t turn = 0;
  for (const std::string& line : lines_of(sections[2])) {
    add_tensor(line, shards.at(has_index ? turn++ % 2 : 0));
  }
  put_file(kConfigName, sections[0]);
  if (sections[1] == "ranks") {
    shards[0].put("rank0.safetensors");
    return shards[0].put("rank1.safetensors");
  }
  shards[0].put(has_index ? "a" : kSingleFileName);
  if (!has_index) return;
  shards[1].put("b");
  put_file(kIndexName, sections[1]);
}

}  // namespace

void fuzz(std::string_view input) {
  put_model(input);
  const StoredModel model(input_folder());
  for (const auto& [name, tensor] : model.checkpoint().tensors()) {
    require(tensor.file.parent_path() == input_folder(), "every file is in the model's folder");
  }
  for (const auto& [name, tensor] : model.logical().tensors()) {
    require(std::ssize(model.logical().read(tensor, {0, tensor.elements()})) == tensor.bytes(),
            "a tensor decodes to its size");
  }
  if (!why_undescribed(model.checkpoint().config())) {
    for (const LinearSpec* linear : model.architecture().linears()) {
      require(std::ssize(model.read_weights(*linear, {linear->rows - 1, linear->rows})) ==
                  linear->columns,
              "a layer has the columns of its description");
      static_cast<void>(model.input_quantizer(*linear));
    }
  }
}

}  // namespace shardpress
