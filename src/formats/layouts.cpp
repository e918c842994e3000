#include "formats/layouts.h"

#include "formats/paddle/paddle.h"
#include "formats/single_file.h"
#include "formats/trtllm/trtllm.h"

namespace shardpress {
namespace {

Exported write_trtllm(const ModelTensors& model, const LayoutRequest& request) {
  const TrtQuantization quantization = quantization_to_reshard(model.folder);
  return export_trtllm(model, request.options, quantization);
}

template <bool kAsPdparams>
Exported write_paddle(const ModelTensors& model, const LayoutRequest& request) {
  if (request.options.repack_w4a8)
    throw InputError("--option repack_w4a8", "is for compress", "use the recipe paddle-w4a8");
  return export_paddle(model,
                       {request.options, request.cast, kAsPdparams, request.max_shard_bytes});
}

}  // namespace

std::span<const Layout> layouts() {
  static const std::vector<std::string> paddle{"names", "use_ep", "draft_type", "interleaved_gate",
                                               "repack_w4a8"};
  static const std::vector<Layout> all{
      {.name = "trtllm",
       .write = write_trtllm,
       .folder = {is_trtllm, read_trtllm},
       .options = {"tp", "pp"}},
      {.name = "paddle",
       .write = write_paddle<false>,
       .tensors = {is_paddle_layout, read_paddle},
       .folder = {has_paddle_ranks, read_paddle_ranks},
       .options = paddle,
       .casts = true,
       .has_shards = true},
      {.name = "pdparams", .write = write_paddle<true>, .options = paddle, .casts = true},
      {.name = "mindspore",
       .write = export_mindspore,
       .options = {"names", "qkv_concat", "mlp_concat", "use_rearrange_rope", "crc"},
       .casts = true,
       .is_one_file = true,
       .suffix = ".ckpt"},
      {.name = "torch", .write = export_torch, .is_one_file = true},
  };
  return all;
}

const Layout* find_layout(std::string_view name) {
  const auto found = std::ranges::find(layouts(), name, &Layout::name);
  return found == layouts().end() ? nullptr : &*found;
}

bool has_shards(std::string_view format) {
  const Layout* layout = find_layout(format);
  return layout == nullptr || layout->has_shards;
}

}  // namespace shardpress
