#include "io/foreign_types.h"
#include "io/pickle.h"
#include "io/torch_file.h"
#include "io/zip.h"

namespace shardpress {
namespace {

using enum Opcode;

void describe(const TensorSpec& tensor, std::size_t key, PickleWriter& pickle) {
  const ForeignType type = foreign_type_of(tensor.dtype);
  const bool is_typed = !type.torch_storage.empty();
  pickle.text(tensor.name)
      .global("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3")
      .put(kMark, kMark)
      .text("storage")
      .global(is_typed ? "torch" : "torch.storage",
              is_typed ? type.torch_storage : "UntypedStorage")
      .text(std::to_string(key))
      .text("cpu")
      .integer(tensor.bytes() / (is_typed ? tensor.dtype.bits / 8 : 1))
      .put(kTuple, kPersistent)
      .integer(0)
      .tuple(tensor.shape)
      .tuple(row_major_strides(tensor.shape))
      .put(kFalse)
      .global("collections", "OrderedDict")
      .put(kEmptyTuple, kReduce);
  if (!is_typed) pickle.global("torch", type.torch);
  pickle.put(kTuple, kReduce);
}

}  // namespace

std::optional<std::string_view> torch_type_name(DType dtype) {
  const std::string_view name = foreign_type_of(dtype).torch;
  return name.empty() ? std::nullopt : std::optional(name);
}

void write_torch_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                      const TensorFeed& feed) {
  PickleWriter pickle;
  pickle.put(kProtocol, 2, kEmptyDict, kMark);
  for (std::size_t i = 0; i < tensors.size(); ++i) describe(tensors[i], i, pickle);
  ZipWriter zip(file);
  zip.add("archive/data.pkl", pickle.put(kSetItems, kStop).take());
  zip.add("archive/byteorder", "little");
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    zip.add("archive/data/" + std::to_string(i), tensors[i].bytes(),
            [&](const ByteSink& sink) { feed(i, sink); });
  }
  zip.add("archive/version", "3\n");
  zip.finish();
}

}  // namespace shardpress
