#pragma once

#include <variant>

#include "device/kernels/activations.h"
#include "device/kernels/experts.h"
#include "device/kernels/generation.h"
#include "device/kernels/gptq.h"
#include "device/kernels/indexers.h"
#include "device/kernels/matrices.h"
#include "device/kernels/packing.h"
#include "device/kernels/pruning.h"
#include "device/kernels/rounding.h"
#include "device/kernels/scale_search.h"
#include "device/kernels/scans.h"
#include "device/kernels/shared_norm.h"
#include "device/kernels/sparsegpt.h"
#include "device/kernels/statistics.h"
#include "device/kernels/streams.h"

namespace shardpress {

/// Every kernel. Adding a functor to this list makes each back end compile and run it.
struct Kernel {
  template <class Functor>
  Kernel(const Functor& chosen) : functor(chosen) {}  // Implicit, so that `launch` takes a functor.

  std::variant<Convert, LookUp, Normalize, AddBias, ApplyRope, Activate, QuantizeActivations, Fill,
               SumColumns, CountWeights, ObserveFeatures, SummarizeLogits, MeasureGroups,
               FindLargest, FindBlockLargest, WidenSpans, FitAffines, RoundToGrid, ReadDiagonal,
               PermuteSymmetric, CheckPivots, TransposeTiles, SubstituteBlock, GptqBlock,
               DescendBlock, WeighScales, SearchGptqScales, ScoreBlock, PruneBlock, Combine,
               Rescale, AddRowProducts, MeasureColumns, Symmetrize, ScoreWeights, FindRowThresholds,
               CountScoreBytes, SettleByte, DealTies, ApplyThresholds, ApplyPattern, PackCodes,
               PackZeroPoints, StoreFloats, StoreScales, CopyRuns, ChooseExperts, GatherColumns,
               AddColumns, ScaleValues, GateRows, Convolve, Discretize, SumDecays, StageChunkKeys,
               DecayPairs, InvertChunks, StageChunkValues, DecayStates, UnstageChunks, PoolKeys,
               AddIndexScores, ScoreKeyBlocks, SelectEntries, WeighStreams, CollapseStreams,
               UpdateStreams, GateByAgreement, MeasureTiles, NormalizeRows, FoldRows, ListTokens,
               AttendToCache, AddGumbelNoise, FitBlocks, PackBlocks, PackRowPairs>
      functor;
};

}  // namespace shardpress
