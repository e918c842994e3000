#include "tensors/lazy_tensor.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <thread>

#include "base/error.h"

namespace shardpress {
namespace {

using Rows = std::vector<std::vector<float>>;

// A lazy matrix, and the same worked out value by value.
struct Twins {
  LazyTensor lazy;
  Rows rows;
};

Twins counting(Index height, Index width, float first) {
  std::vector<float> values(height * width);
  std::iota(values.begin(), values.end(), first);
  Rows rows;
  for_each_piece({0, height * width}, width, [&](Range row) {
    rows.emplace_back(values.begin() + row.begin, values.begin() + row.end);
  });
  return {holding(kF32, {height, width}, narrow(values, FloatType::kF32)), rows};
}

Twins rearranged(const Twins& from, const LazyTensor& lazy,
                 const std::function<float(Index, Index)>& value_at) {
  Twins result{lazy, Rows(lazy.rows(), std::vector<float>(lazy.row_size()))};
  EXPECT_EQ(lazy.dtype, from.lazy.dtype);
  for (Index row = 0; row < lazy.rows(); ++row) {
    for (Index column = 0; column < lazy.row_size(); ++column)
      result.rows[row][column] = value_at(row, column);
  }
  return result;
}

Range some_of(Index size, std::mt19937& random) {
  const Index begin = std::uniform_int_distribution<Index>(0, size - 1)(random);
  return {begin, std::uniform_int_distribution<Index>(begin + 1, size)(random)};
}

Twins changed(const Twins& old, std::mt19937& random) {
  const Index height = old.lazy.rows();
  const Index width = old.lazy.row_size();
  const Range rows = some_of(height, random);
  const Range columns = some_of(width, random);
  const Twins other = counting(height, width, static_cast<float>(random() % 10000));
  switch (random() % 6) {
    case 0:
      return rearranged(old, rows_of(old.lazy, rows),
                        [&](Index r, Index c) { return old.rows[rows.begin + r][c]; });
    case 1:
      return rearranged(old, columns_of(old.lazy, columns),
                        [&](Index r, Index c) { return old.rows[r][columns.begin + c]; });
    case 2:
      return rearranged(old, transposed(old.lazy),
                        [&](Index r, Index c) { return old.rows[c][r]; });
    case 3:
      return rearranged(old, stack_rows({old.lazy, other.lazy}), [&](Index r, Index c) {
        return (r < height ? old : other).rows[r % height][c];
      });
    case 4:
      return rearranged(old, join_columns({other.lazy, old.lazy}), [&](Index r, Index c) {
        return (c < width ? other : old).rows[r][c % width];
      });
    default:
      if (height % 4 != 0) return old;
      return rearranged(old, even_rows_first(old.lazy, 4), [&](Index r, Index c) {
        return old.rows[r - r % 4 + std::array{0, 2, 1, 3}[r % 4]][c];
      });
  }
}

void expect_same(const Twins& twins, Range range) {
  std::vector<float> expected;
  const Index width = twins.lazy.row_size();
  for (Index i = range.begin; i < range.end; ++i)
    expected.push_back(twins.rows[i / width][i % width]);
  EXPECT_EQ(widen(twins.lazy.read(range), FloatType::kF32), expected);
}

TEST(LazyTensor, AnyRangeOfAnyChainOfChangesHasItsValues) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Twins twins = counting(8, 12, 0);
    for (int step = 0; step < 5; ++step) {
      twins = changed(twins, random);
      expect_same(twins, some_of(twins.lazy.elements(), random));
    }
    expect_same(twins, {0, twins.lazy.elements()});
  }
}

// Each byte is a hash of its place.
LazyTensor hashed(DType dtype, Index height, Index width) {
  return {dtype, {height, width}, {}, [size = dtype.bits / 8](Range range) {
            Bytes bytes(range.size() * size);
            for (Index i = 0; i < std::ssize(bytes); ++i)
              bytes[i] = static_cast<std::byte>((range.begin * size + i) * 2654435761 >> 16);
            return bytes;
          }};
}

void expect_row_is_column(const LazyTensor& turned, const LazyTensor& matrix, Index column) {
  Bytes expected;
  for (Index row = 0; row < matrix.rows(); ++row) {
    const Index place = row * matrix.row_size() + column;
    std::ranges::copy(matrix.read({place, place + 1}), std::back_inserter(expected));
  }
  EXPECT_EQ(turned.read_rows({column, column + 1}), expected) << "column " << column;
}

TEST(LazyTensor, ElementsOfEverySizeAreTransposedInWholeTilesAndAtEdges) {
  for (const char* name : {"U8", "U16", "U32", "U64"}) {
    const LazyTensor matrix = hashed(dtype_named(name).value(), 301, 70);
    const LazyTensor turned = transposed(matrix);
    for (Index column = 0; column < 70; ++column) expect_row_is_column(turned, matrix, column);
  }
}

TEST(LazyTensor, ThreadsShareMoreBandsThanAreKept) {
  const std::array matrices{hashed(kF32, 300, 40), hashed(kF32, 70, 90), hashed(kF32, 500, 33)};
  const std::array turned{transposed(matrices[0]), transposed(matrices[1]),
                          transposed(matrices[2])};
  std::array<std::jthread, 4> threads;
  for (std::size_t thread = 0; thread < threads.size(); ++thread) {
    threads[thread] = std::jthread([&, thread] {
      for (std::size_t step = 0; step < 30; ++step) {
        const std::size_t which = (step + thread / 2) % matrices.size();
        expect_row_is_column(turned[which], matrices[which], static_cast<Index>(step));
      }
    });
  }
}

TEST(LazyTensor, FewColumnsOfLongRowsAreReadAlone) {
  const Twins wide = counting(3, 20000, 0);
  Index read = 0;
  const LazyTensor watched = wide.lazy.derived(kF32, wide.lazy.shape, [&](Range range) {
    read += range.size();
    return wide.lazy.read(range);
  });
  EXPECT_EQ(columns_of(watched, {5, 7}).float_rows({1, 3}),
            (std::vector<float>{20005, 20006, 40005, 40006}));
  EXPECT_EQ(read, 4);
}

TEST(LazyTensor, PartsThatDoNotFitAreRefused) {
  const LazyTensor matrix = counting(2, 3, 0).lazy;
  EXPECT_THROW(static_cast<void>(stack_rows({matrix, transposed(matrix)})), InputError);
  EXPECT_THROW(static_cast<void>(join_columns({matrix, cast(matrix, FloatType::kF16, "w")})),
               InputError);
}

}  // namespace
}  // namespace shardpress
