#pragma once

// What the emulation tells the outside: faults, counts and the trace.

#include <fmt/format.h>

#include <string_view>

#include "emulation/core/settings.h"

namespace emulation {

[[noreturn]] void report_fault(fmt::string_view format, fmt::format_args values);
void write_trace(std::string_view kind, int stream, fmt::string_view format,
                 fmt::format_args values);

/// Ends the process, for something that a manual forbids or leaves undefined.
template <class... Values>
[[noreturn]] void fault(fmt::string_view format, const Values&... values) {
  report_fault(format, fmt::make_format_args(values...));
}

template <class... Values>
void require(bool holds, fmt::string_view format, const Values&... values) {
  if (!holds) fault(format, values...);
}

/// Streams are numbered from 1, and 0 stands for none.
template <class... Values>
void trace(std::string_view kind, int stream, fmt::string_view format = "",
           const Values&... values) {
  write_trace(kind, stream, format, fmt::make_format_args(values...));
}

/// A total that is written out at exit. Its name must be listed in report.cpp.
[[nodiscard]] Index& counter(std::string_view name);

/// All the totals so far, as an object on one line.
[[nodiscard]] std::string counts_as_json();

/// Arranges for the counts to be written at exit.
void start_counting();

}  // namespace emulation
