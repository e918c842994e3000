#include "models/op_spec.h"

#include <algorithm>

namespace shardpress {
namespace {

class PartLister {
 public:
  explicit PartLister(OpParts& parts) : parts_(parts) {}

  void operator()(const NormSpec& norm) const { parts_.add(norm); }
  void operator()(const TensorShape& constant) const { parts_.constants.push_back(constant); }
  void operator()(const Rope& rope) const { parts_.ropes.push_back(rope); }
  template <class Part>
  void operator()(const std::optional<Part>& part) const {
    if (part) (*this)(*part);
  }

  void operator()(const PooledKeys& keys) const {
    list(keys.bias, keys.token_norm, keys.norm, keys.rope);
  }
  void operator()(const IndexerSpec& indexer) const {
    if (indexer.sharing != Sharing::kTakes) list(indexer.keys, indexer.query_norm, indexer.rope);
  }
  void operator()(const AttentionOp& op) const {
    list(op.query_norm, op.key_norm, op.value_norm, op.rope, op.sinks, op.pooled, op.indexer);
    if (op.rope && op.rotates_back()) list(op.rope->reversed());
  }

  void operator()(const ConvolutionSpec& convolution) const {
    list(convolution.weight, convolution.bias);
  }
  void operator()(const ScanOp& op) const {
    list(op.queries.convolution, op.keys.convolution, op.values.convolution, op.decay_bias,
         op.log_rates, op.skips, op.norm);
  }

  void operator()(const ActivationOp& /*op*/) const {}
  void operator()(const StoreOp& /*op*/) const {}
  void operator()(const ResidualOp& op) const { list(op.norm, op.factor); }
  void operator()(const AddOp& op) const { list(op.how); }

  void operator()(const ReadStreamsOp::Sinkhorn& mixer) const {
    list(mixer.projection, mixer.bias, mixer.scales);
  }
  void operator()(const ReadStreamsOp::LowRank& mixer) const {
    list(mixer.down, mixer.up, mixer.writing);
  }
  void operator()(const ReadStreamsOp& op) const {
    list(op.norm);
    std::visit(*this, op.mixer);
  }
  void operator()(const WriteStreamsOp& /*op*/) const {}

  void operator()(const NgramGateOp& op) const {
    list(op.key_norm, op.query_norm, op.convolution_norm, op.convolution);
  }
  void operator()(const NgramLookUpOp& op) const {
    parts_.tables.insert(parts_.tables.end(), op.shards.begin(), op.shards.end());
    parts_.integers.insert(parts_.integers.end(), {op.multipliers, op.sizes, op.offsets});
  }
  void operator()(const PerLayerInputOp& op) const {
    list(op.norm);
    parts_.tables.insert(parts_.tables.end(), {op.table, op.projection});
  }
  void operator()(const PredictionInputOp& op) const { list(op.embedding_norm, op.hidden_norm); }

 private:
  template <class... Parts>
  void list(const Parts&... each) const {
    ((*this)(each), ...);
  }

  OpParts& parts_;
};

}  // namespace

void OpParts::add(const NormSpec& norm) {
  if (!norm.is_bare() && std::ranges::count(norms, norm.module, &NormSpec::module) == 0)
    norms.push_back(&norm);
}

void OpParts::add(const Op& op) { std::visit(PartLister(*this), op); }

void OpParts::add(const ValueOp& op) { std::visit(PartLister(*this), op); }

}  // namespace shardpress
