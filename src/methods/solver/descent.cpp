#include "methods/solver/descent.h"

#include "device/kernels/kernel.h"
#include "methods/solver/cholesky_factor.h"

namespace shardpress {

void descend(Backend& device, const Descent& descent, Matrix weights, Index tile) {
  const Matrix hessian = descent.hessian;
  std::vector<float> additions;
  for (const double entry : ridge_of(diagonal_of(device, hessian), descent.settings)) {
    // Inputs that were all idle must not divide by zero.
    additions.push_back(std::max(static_cast<float>(entry), std::numeric_limits<float>::min()));
  }
  const Buffer ridge(device, additions);

  const Tiles tiles(device, weights, tile);
  const Tiles errors(device, weights, tile);
  const Tiles slopes(device, weights, tile);
  std::optional<Tiles> pruned;
  if (descent.pruned.data != nullptr) {
    pruned.emplace(device, weights, tile).assign(descent.pruned, nullptr);
  }
  tiles.assign(weights, nullptr);
  errors.assign(descent.goal, nullptr);
  device.launch(Combine{errors.all(), tiles.all(), -1, errors.all()});

  const Range columns{0, weights.columns};
  for (Index pass = 0; pass < descent.passes; ++pass) {
    for_each_piece(columns, kBlockColumns, [&](Range block) {
      slopes.gemm(
          {.block = block, .couplings = hessian.row_range(block), .from = errors, .rows = columns});
      device.launch(DescendBlock{
          .tiles = tiles.all(),
          .errors = errors.all(),
          .slopes = slopes.all(),
          .pruned = pruned ? pruned->all() : Matrix{},
          .hessian = hessian,
          .ridge = ridge.data(),
          .block = block,
          .scales = descent.scales != nullptr ? tiled(*descent.scales) : TiledScales{}});
    });
  }
  tiles.copy_to(weights, nullptr);
}

// A block's slopes come from all the columns, which is twice the GEMM of GPTQ's pass.
Cost descent_cost(const LayerShape& layer, Index passes) {
  return solver_pass_cost(layer, 4)
      .add(Phase::kSolve, Unit::kSolverFlops, layer.weights() * real(layer.spec.columns))
      .repeated(real(passes));
}

}  // namespace shardpress
