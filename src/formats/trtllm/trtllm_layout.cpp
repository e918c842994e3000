#include "formats/trtllm/trtllm_layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/strings.h"
#include "models/tensor_parallel.h"

namespace shardpress {
namespace {

using Part = TrtLinear::Part;

Range share(Range whole, Index part, Index parts) {
  return Range{part, part + 1}.scaled(whole.size() / parts).shifted(whole.begin);
}

Part rows_share(const LinearSpec& linear, Range rows, Index part, Index parts) {
  return {&linear, share(rows, part, parts), {0, linear.columns}};
}

Part rows_share(const LinearSpec& linear, Index part, Index parts) {
  return rows_share(linear, {0, linear.rows}, part, parts);
}

Part columns_share(const LinearSpec& linear, Index part, Index parts) {
  return {&linear, {0, linear.rows}, share({0, linear.columns}, part, parts)};
}

// With more ranks than key-value heads, neighbours repeat one.
std::vector<Part> attention_inputs(const BlockSpec& block, Index rank, Index tp) {
  const std::vector<LinearSpec>& layers = block.sites[kQkv].linears;
  const AttentionOp& attention = *block.attention();
  std::vector<Part> parts;
  Index start = 0;
  for (const Index heads : {attention.heads, attention.kv_heads, attention.kv_heads}) {
    const Index shares = std::min(tp, heads);
    const Range rows = Range{0, heads * attention.head_size}.shifted(start);
    parts.push_back(rows_share(layers[layers.size() == 1 ? 0 : parts.size()], rows,
                               rank / (tp / shares), shares));
    if (layers.size() == 1) start = rows.end;
  }
  return parts;
}

void add_mlp(const std::string& prefix, const BlockSpec& block, Index rank, Index tp,
             std::vector<TrtLinear>& linears) {
  const std::vector<LinearSpec>& inputs = block.sites[kMlpInput].linears;
  const LinearSpec& first = inputs.front();
  if (first.rows != mlp_width(block)) {
    const Index half = first.rows / 2;
    linears.push_back({prefix + "fc",
                       {rows_share(first, {half, first.rows}, rank, tp),
                        rows_share(first, {0, half}, rank, tp)}});
  } else {
    linears.push_back({prefix + "fc", {rows_share(first, rank, tp)}});
  }
  // What is called the gate here is the branch without the activation function.
  if (inputs.size() == 2) linears.push_back({prefix + "gate", {rows_share(inputs[1], rank, tp)}});
  linears.push_back(
      {prefix + "proj", {columns_share(block.sites[kMlpOutput].linears.front(), rank, tp)}, true});
}

void add_experts(const std::string& prefix, const BlockSpec& block, Index rank,
                 const TrtMapping& mapping, std::vector<TrtLinear>& linears) {
  const Range own = share({0, std::ssize(block.experts())}, rank % mapping.moe_ep, mapping.moe_ep);
  const Index part = rank / mapping.moe_ep;
  const Index parts = mapping.tp / mapping.moe_ep;
  TrtLinear inputs{prefix + "fc", {}, false, own.size()};
  TrtLinear outputs{prefix + "proj", {}, true, own.size()};
  for (const BlockSpec& expert : block.experts().subspan(own.begin, own.size())) {
    inputs.parts.push_back(rows_share(expert.sites.front().linears[1], part, parts));
    inputs.parts.push_back(rows_share(expert.sites.front().linears[0], part, parts));
    outputs.parts.push_back(columns_share(expert.sites.back().linears.front(), part, parts));
  }
  linears.insert(linears.end(), {inputs, outputs});
}

void add_norm(const std::string& module, const NormSpec& norm, std::vector<TrtWhole>& wholes) {
  wholes.push_back({module + ".weight", {norm.module + ".weight", {norm.size}}});
  if (norm.centered) wholes.push_back({module + ".bias", {norm.module + ".bias", {norm.size}}});
}

}  // namespace

void TrtMapping::check(const Architecture& model, const std::string& where) const {
  const Index blocks = std::ssize(model.blocks);
  if (pp > blocks) {
    throw InputError(
        where, fmt::format("pp is {}, and the model has only {}", pp, counted(blocks, "block")),
        "choose a smaller pipeline-parallel degree");
  }
  const BlockSpec& block = model.blocks.front();
  const Index experts = std::ssize(block.experts());
  const Index width = mlp_width(block);
  const AttentionOp& attention = *block.attention();
  ParallelDegrees allowed(attention.heads, attention.kv_heads);
  // Experts are cut only among the devices that hold the same ones.
  allowed.split(experts > 0 ? width * moe_ep : width);
  const auto fits = [&](Index degree) {
    return allowed.allow(degree) && degree % moe_ep == 0 && experts % moe_ep == 0;
  };
  if (fits(tp)) return;
  std::vector<Index> degrees = allowed.all();
  std::erase_if(degrees, std::not_fn(fits));
  throw InputError(
      where,
      fmt::format("tp is {}, which does not divide the model's {} heads, {} key-value heads and "
                  "MLP width of {} evenly",
                  tp, attention.heads, attention.kv_heads, width),
      degrees.empty() ? "correct 'moe_ep_size'"
                      : fmt::format("choose one of {}", fmt::join(degrees, ", ")));
}

Index TrtLinear::rows() const {
  Index count = 0;
  for (const Part& part : parts) count += part.rows.size();
  return count;
}

std::vector<Index> TrtLinear::shape() const {
  return experts > 0 ? std::vector{experts, rows() / experts, columns()}
                     : std::vector{rows(), columns()};
}

TrtRank::TrtRank(const Architecture& model, const TrtMapping& mapping, Index rank)
    : has_embedding(rank < mapping.tp),
      has_head(rank / mapping.tp == mapping.pp - 1),
      vocabulary(
          share({0, round_up(model.vocabulary, mapping.tp)}, rank % mapping.tp, mapping.tp)) {
  const Index own = rank % mapping.tp;
  // The first stages take one block more.
  const auto start_of = [&, count = std::ssize(model.blocks)](Index stage) {
    return stage * (count / mapping.pp) + std::min(stage, count % mapping.pp);
  };
  for (Index i = start_of(rank / mapping.tp); i < start_of(rank / mapping.tp + 1); ++i) {
    const BlockSpec& block = model.blocks[i];
    const std::string prefix = fmt::format("transformer.layers.{}.", blocks.size());
    blocks.emplace_back(prefix, &block);
    add_norm(prefix + "input_layernorm", block.sites[kQkv].norm.value(), wholes);
    add_norm(prefix + "post_layernorm",
             (block.mixture ? block.mixture->norm : block.sites[kMlpInput].norm).value(), wholes);
    linears.push_back({prefix + "attention.qkv", attention_inputs(block, own, mapping.tp)});
    linears.push_back(
        {prefix + "attention.dense",
         {columns_share(block.sites[kAttentionOutput].linears.front(), own, mapping.tp)},
         true});
    if (block.mixture) {
      add_experts(prefix + "mlp.", block, own, mapping, linears);
      wholes.push_back({prefix + "mlp.router.weight",
                        {block.mixture->router, {std::ssize(block.experts()), model.hidden}},
                        true});
    } else {
      add_mlp(prefix + "mlp.", block, own, mapping.tp, linears);
    }
  }
  if (has_embedding && model.position_embedding)
    wholes.push_back({"transformer.position_embedding.weight",
                      {*model.position_embedding, {model.context, model.hidden}}});
  if (has_head) add_norm("transformer.ln_f", model.final_norm, wholes);
}

}  // namespace shardpress
