#pragma once

// A fault ends the process, and settings are read once, so tests of either run in a child process.

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <string>

namespace emulation::checks {

using Environment = std::map<std::string, std::string>;

inline void expect_exit(int code, const std::string& output, const Environment& environment,
                        const std::function<void()>& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    for (const auto& [name, value] : environment) ::setenv(name.c_str(), value.c_str(), 1);
    body();
    const testing::TestResult& result =
        *testing::UnitTest::GetInstance()->current_test_info()->result();
    // GoogleTest silences the child, but shows what it wrote to standard error.
    for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
    std::exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(code), output);
}

/// Runs `body` in a child process, where its expectations must hold and nothing may fault.
inline void expect_clean(const Environment& environment, const std::function<void()>& body) {
  expect_exit(0, "", environment, body);
}

inline void expect_fault(const std::string& message, const std::function<void()>& body,
                         const Environment& environment = {}) {
  expect_exit(70, "emulation fault: .*" + message, environment, body);
}

/// Runs `body` with and without its planted mistake. It must fault with it, and only then.
inline void expect_caught(const std::string& message, const std::function<void(bool)>& body,
                          const Environment& environment = {}) {
  expect_fault(message, [&] { body(true); }, environment);
  expect_clean(environment, [&] { body(false); });
}

}  // namespace emulation::checks
