#pragma once

#include <map>
#include <span>

#include "data/samples/samples.h"

namespace shardpress {

/// Finds padding among token ids that come without a mask: runs of the model's padding or end
/// token, or runs of any one id at the ends of many rows.
class PaddingCheck {
 public:
  explicit PaddingCheck(const SampleRequest& request) : request_(request) {}

  /// Takes the next piece of a row. Tokens that calibration cuts off are not looked at.
  void add(std::span<const TokenId> ids, bool ends_row, bool is_stream = false);
  /// Throws `InputError` if there was padding.
  void finish() const;

 private:
  struct Runs {
    Index all = 0;
    Index at_ends = 0;
  };

  void end_run(bool ends_row);

  const SampleRequest& request_;
  /// How many tokens lay in long runs of each id.
  std::map<TokenId, Runs> runs_;
  Index tokens_ = 0;
  Index row_length_ = 0;
  TokenId run_id_ = 0;
  Index run_length_ = 0;
};

}  // namespace shardpress
