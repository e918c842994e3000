// A safetensors file. Sections: the header, which is given its length, and the data. With only one
// section, that is the whole file.

#include "io/safetensors.h"

#include "fuzz/fuzz.h"

namespace shardpress {

void fuzz(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 2);
  const std::uint64_t length = sections[0].size();
  const std::string prefix(reinterpret_cast<const char*>(&length), sizeof length);
  const InputFile file(put_file(
      "model.safetensors", length == input.size() ? input : prefix + sections[0] + sections[1]));

  const SafetensorsHeader header(file);
  const std::vector<StoredTensor> tensors = header.parse();
  Index end = std::ssize(prefix) + header.bytes();
  for (const StoredTensor& tensor : tensors) {
    require(tensor.offset == end && tensor.bytes() >= 0, "each tensor follows the last");
    end += tensor.bytes();
  }
  require(end == file.size(), "the tensors fill the file");
  // The count may take a name or a text for the metadata.
  require(std::ssize(tensors) <= header.tensor_count() + 1, "the count misses no tensors");
}

}  // namespace shardpress
