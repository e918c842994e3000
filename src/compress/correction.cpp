#include "compress/correction.h"

#include "compress/output_error.h"
#include "device/kernels/kernel.h"

namespace shardpress {

DenseTwin::DenseTwin(Worker worker, const Architecture& model, std::span<const BlockSpec> blocks,
                     Stream& residual, StreamRoom& room)
    : worker_(worker),
      residual_(residual),
      goals_(worker.device, residual.batches(), goal_rows(Seat::of(worker), model, blocks),
             worker.precision, room, blocks.front().is_expert() ? 1 : Stream::kSlots),
      sweeper_(worker, model, blocks, residual.batches(), room) {}

Index DenseTwin::goal_rows(const Seat& seat, const Architecture& model,
                           std::span<const BlockSpec> blocks) {
  const Sharding sharding(seat, model);
  Index most = 0;
  for (const BlockSpec& block : blocks) {
    PerSite<Index> rows{};
    sharding.for_each_linear(block, [&](Site site, const LinearSpec&, const Partition& tiles) {
      rows[site] += round_up(tiles.of(seat.rank).size(), kRowAlignment);
    });
    most = std::max(most, std::ranges::max(rows));
  }
  return most;
}

void DenseTwin::advance(const Block& block, Site site, Stream& compressed) {
  const std::vector<Linear>& linears = block.linears[site];
  places_.clear();
  Index rows = 0;
  for (const Linear& linear : linears) {
    places_[&linear] = {rows, rows + linear.rows.size()};
    rows += round_up(linear.rows.size(), kRowAlignment);
  }
  const bool adds = block.spec->adds_to_residual(site);
  const auto keep = [&](Index batch, const std::vector<Matrix>& outputs) {
    const Operand goals = goals_.write(batch, rows);
    const Matrix given = adds ? compressed.read(batch).floats() : Matrix{};
    for (std::size_t i = 0; i < linears.size(); ++i) {
      worker_.device.launch(Combine{outputs[i], given, -1, goals.row_range(places_[&linears[i]]),
                                    linears[i].bias.data()});
    }
  };
  sweeper_.advance(block, site, residual_, {.outputs = keep});
}

Operand DenseTwin::goal(const Linear& linear, Index batch) {
  return goals_.read(batch).row_range(places_.at(&linear));
}

CorrectionStep::CorrectionStep(Worker worker, const Linear& linear, Batches batches)
    : device_(&worker.device),
      linear_(&linear),
      sums_(worker, linear.rows.size() * padded_stride(linear.spec->columns), batches) {}

void CorrectionStep::add(DenseTwin& twin, Index batch, int part, Operand input) {
  const Matrix sums = padded_view(sums_.of(part), linear_->rows.size(), input.rows);
  const Operand goal = twin.goal(*linear_, batch);
  std::vector<Product> products;
  for_each_piece({0, goal.rows}, linear_->partition.tile(), [&](Range rows) {
    products.push_back({.a = goal.row_range(rows),
                        .b = input,
                        .c = sums.row_range(rows),
                        .transpose_b = true,
                        .beta = 1});
  });
  device_->multiply(products);
}

// The step is (Y X' - W H) / (H + damping), so damping holds the weights near where they were.
PaddedMatrix CorrectionStep::solve(Matrix hessian, const Factorization& factors) && {
  const Index tile = linear_->partition.tile();
  PaddedMatrix step(std::move(sums_).finish(), linear_->rows.size(), hessian.rows);
  {
    const PaddedMatrix weights = copy_of(*device_, linear_->weights());
    std::vector<Product> products;
    add_tile_products(weights.view(), hessian, step.view(), tile, 1, products);
    for (Product& product : products) product.alpha = -1;
    device_->multiply(products);
  }
  factors.solve(*device_, step.view(), tile);
  return step;
}

}  // namespace shardpress
