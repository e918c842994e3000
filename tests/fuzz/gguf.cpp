// A GGUF file: its header, the model that its keys describe, its blocks and its tokenizer.

#include "checkpoint/logical_checkpoint.h"
#include "data/tokenizer/tokenizer.h"
#include "fuzz/fuzz.h"

namespace shardpress {

void fuzz(std::string_view input) {
  constexpr Index kMostElements = 512;
  const Path file = put_file("model.gguf", input);
  const LogicalCheckpoint model(file.string());
  for (const auto& [name, tensor] : model.tensors()) {
    const Index count = std::min(tensor.elements(), kMostElements);
    for (const Index begin : {Index{0}, tensor.elements() - count})
      require(std::ssize(model.read_floats(tensor, {begin, begin + count})) == count,
              "a tensor can be read");
  }
  if (const std::optional<Tokenizer> tokenizer = Tokenizer::of_model(file))
    static_cast<void>(tokenizer->encode("the text"));
}

}  // namespace shardpress
