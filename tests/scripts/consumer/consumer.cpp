// consumer FILE: saves a 2:4 matrix compressed, and fails unless it loads as it was.

#include <shardpress/job.h>
#include <shardpress/tensors.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  shardpress::Tensor matrix{.name = "proj.weight", .dtype = "I8", .shape = {256, 256}};
  for (int i = 0; i < 256 * 256; ++i) matrix.bytes.push_back(std::byte(i % 2 * (i % 97 + 1)));
  shardpress::save_tensors({&matrix, 1}, argv[1], {.format = "sparse-24-bitmask"});

  const auto stored = std::filesystem::file_size(argv[1]);
  std::cout << matrix.bytes.size() << " bytes in " << stored << '\n';
  const bool is_whole = shardpress::TensorReader(argv[1]).read(matrix.name).bytes == matrix.bytes;
  return is_whole && stored < matrix.bytes.size() ? 0 : 1;
}
