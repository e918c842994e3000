// What libFuzzer calls.

#include <array>
#include <cstdint>
#include <random>

#include "fuzz/fuzz.h"

namespace {

constexpr const char* kDigits = "0123456789";
constexpr std::array kEdges{"0",
                            "1",
                            "2",
                            "3",
                            "8",
                            "-1",
                            "0.5",
                            "1e308",
                            "1e-320",
                            "4096",
                            "65536",
                            "2147483647",
                            "2147483648",
                            "1000000000000",
                            "4611686018427387904",
                            "9223372036854775807",
                            "-9223372036854775808",
                            "18446744073709551615",
                            "null",
                            "true",
                            "[]",
                            "{}",
                            "\"\""};

}  // namespace

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t most);

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static_cast<void>(shardpress::try_input({data, size}));
  return 0;
}

// Changed bytes seldom leave JSON valid, so some changes put a value in the place of a number.
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t most,
                                               unsigned seed) {
  std::minstd_rand random(seed);
  std::string text(data, size);
  const std::size_t begin = text.find_first_of(kDigits, random() % (size + 1));
  if (begin == text.npos || random() % 4 != 0) return LLVMFuzzerMutate(data, size, most);
  text.replace(begin, text.find_first_not_of(kDigits, begin) - begin,
               kEdges.at(random() % kEdges.size()));
  return text.copy(data, most);
}
