#pragma once

#include "report/advice.h"

namespace shardpress {

/// The text of report.html, which loads nothing and runs nothing.
[[nodiscard]] std::string make_report_page(const Json& report, const Advice& advice,
                                           const std::string& method);

}  // namespace shardpress
