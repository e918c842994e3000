#include "runtime/head.h"

#include "device/kernels/kernel.h"

namespace shardpress {

namespace {

LinearSpec head_layer(const Architecture& model) {
  return {module_of(model.head), model.vocabulary, model.hidden};
}

}  // namespace

Head::Head(Worker worker, const StoredModel& model, Index tokens)
    : worker_(worker),
      features_(Sharding(worker, model.architecture()).residual()),
      vocabulary_(Sharding(worker, model.architecture()).vocabulary()),
      as_served_(worker.cluster.agreed([&] {
        return InputQuantizer(worker, model.input_quantizer(head_layer(model.architecture())),
                              features_.rows(), tokens);
      })),
      scale_(model.architecture().logit_scale),
      soft_cap_(model.architecture().logit_cap) {
  worker.cluster.together([&] {
    if (model.architecture().has_final_norm)
      norm_.emplace(worker.device, model, model.architecture().final_norm);
    read_weights(model);
    gathered_ = padded_buffer(worker.device, features_.rows(), tokens);
    normalized_values_ = padded_buffer(worker.device, features_.rows(), tokens, worker.precision);
    logits_ = padded_buffer(worker.device, most_rows(), tokens);
  });
}

void Head::read_weights(const StoredModel& model) {
  const Range own = vocabulary_.of(worker_.cluster.rank());
  const Index columns = features_.rows();
  weight_values_ = padded_buffer(worker_.device, own.size(), columns, worker_.precision);
  weights_ = padded_view(weight_values_, own.size(), columns, worker_.precision);
  for_each_piece(own, rows_per_read(columns), [&](Range rows) {
    const Buffer piece(worker_.device, model.read_rows(model.architecture().head, rows));
    worker_.device.launch(Convert{dense_view(piece, rows.size(), columns),
                                  weights_.row_range(rows.shifted(-own.begin))});
  });
}

void Head::set_weights(Matrix own) const { worker_.device.launch(Convert{own, weights_}); }

void Head::select(Operand own) {
  const Matrix whole = padded_view(gathered_, features_.rows(), own.columns);
  all_gather_rows(worker_, features_, own, whole)();
  normalized_ = padded_view(normalized_values_, whole.rows, whole.columns, worker_.precision);
  if (norm_) {
    norm_->apply(worker_.device, whole, normalized_);
  } else {
    worker_.device.launch(Convert{whole, normalized_});
  }
  normalized_ = as_served_(normalized_);
}

Matrix Head::logits(Range ids) {
  const Range own = vocabulary_.of(worker_.cluster.rank());
  const Matrix logits = padded_view(logits_, ids.size(), normalized_.columns);
  std::vector<Gemm> gemms;
  add_tile_gemms(weights_.row_range(ids.shifted(-own.begin)), normalized_, logits,
                 vocabulary_.tile(), 0, gemms);
  for (Gemm& gemm : gemms) gemm.alpha = scale_;
  worker_.device.gemm(gemms);
  if (soft_cap_ > 0) worker_.device.launch(ScaleValues{logits, logits, 1, soft_cap_});
  return logits;
}

Index Head::bytes(const Load& load, const StoredModel& model) {
  const Index copies = model.layout_of(module_of(load.model.head)) != nullptr ? 2 : 1;
  const Index hidden = load.model.hidden;
  const Partition vocabulary = load.sharding.vocabulary();
  const Index piece = std::min(rows_per_read(hidden), load.own(vocabulary));
  return padded_bytes(load.own(vocabulary), hidden, load.position.precision) +
         piece * hidden * kFloatBytes + load.floats(hidden) + copies * load.operands(hidden) +
         load.floats(kTilesAtOnce * vocabulary.tile());
}

}  // namespace shardpress
