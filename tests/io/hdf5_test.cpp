#include "io/hdf5.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#include <chrono>
#include <csignal>
#include <numeric>
#include <thread>

#include "support/helpers.h"

namespace shardpress {
namespace {

using testing::HasSubstr;
using Shape = std::vector<Index>;

template <class T>
std::vector<T> counting(Index count) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), T{1});
  return values;
}

FileRecord write_example(const Path& path) {
  Hdf5Writer writer(path);
  writer.set_attribute("job", "Voilà");
  writer.set_attribute("block", -(Index{1} << 40));
  writer.write<float>("a/b/floats", {100, 30}, counting<float>(3000));
  writer.write<double>("a/doubles", {3}, counting<double>(3));
  writer.write<std::uint8_t>("bytes", {2, 2}, counting<std::uint8_t>(4));
  return writer.commit();
}

class Hdf5 : public testing::Test {
 protected:
  TemporaryFolder folder_;
  Path path_ = folder_.path() / "data.h5";
};

TEST_F(Hdf5, ReadsWhatWasWritten) {
  write_example(path_);
  const Hdf5Reader reader(path_);
  EXPECT_EQ(reader.text_attribute("job"), "Voilà");
  EXPECT_EQ(reader.integer_attribute("block"), -(Index{1} << 40));
  EXPECT_EQ(reader.text_attribute("absent"), std::nullopt);
  EXPECT_EQ(reader.integer_attribute("absent"), std::nullopt);
  EXPECT_EQ(reader.shape("a/b/floats"), (Shape{100, 30}));
  EXPECT_EQ(reader.read<float>("a/b/floats", {100, 30}), counting<float>(3000));
  EXPECT_EQ(reader.read<double>("a/doubles", {3}), counting<double>(3));
  EXPECT_EQ(reader.open("bytes").read<Index>({{0, 2}, {1, 2}}), (std::vector<Index>{2, 4}));
  for (const char* name : {"a", "/a/b/", "a/b/floats"}) EXPECT_TRUE(reader.contains(name)) << name;
  for (const char* name : {"b", "x/y/z", "bytes/x"}) EXPECT_FALSE(reader.contains(name)) << name;
}

TEST_F(Hdf5, TakesScalarsEmptyDatasetsAndSeveralChunks) {
  const std::vector<std::pair<Shape, Index>> cases{
      {{}, 1}, {{0, 7}, 0}, {{7, 0}, 0}, {{1031, 1033}, 1'065'023}, {{2, 1'100'001}, 2'200'002}};
  for (const auto& [shape, count] : cases) {
    const std::vector<float> values = counting<float>(count);
    Hdf5Writer writer(path_);
    writer.write<float>("x", shape, values);
    EXPECT_LT(writer.commit().bytes, 4 * count + 10'000);
    EXPECT_TRUE(Hdf5Reader(path_).read<float>("x", shape) == values) << count;
  }
}

TEST_F(Hdf5, AnAttributeCanBeLongEmptyOrSetAgain) {
  const std::string text(3'000'000, 'x');
  Hdf5Writer writer(path_);
  writer.set_attribute("long", 1);
  writer.set_attribute("long", text);
  writer.set_attribute("empty", "");
  static_cast<void>(writer.commit());
  EXPECT_TRUE(Hdf5Reader(path_).text_attribute("long") == text);
  EXPECT_EQ(Hdf5Reader(path_).text_attribute("empty"), "");
}

TEST_F(Hdf5, TheSameContentGivesTheSameBytesLater) {
  const FileRecord record = write_example(path_);
  const std::string bytes = read_file(path_);
  EXPECT_EQ(record.bytes, std::ssize(bytes));
  EXPECT_EQ(record.checksum, write_file(folder_.path() / "copy", bytes).checksum);
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));  // HDF5's times are in seconds.
  EXPECT_EQ(write_example(folder_.path() / "later.h5").checksum, record.checksum);
}

TEST_F(Hdf5, AnUncommittedFileLeavesNothing) {
  Hdf5Writer(path_).set_attribute("block", 1);
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
  EXPECT_THROW(Hdf5Writer(folder_.path() / "absent/data.h5"), RunError);
}

TEST_F(Hdf5, DisregardsLocks) {
  write_example(path_);
  const Descriptor holder(::open(path_.c_str(), O_RDWR));
  ASSERT_EQ(::flock(holder.get(), LOCK_EX), 0);
  EXPECT_TRUE(Hdf5Reader(path_).contains("bytes"));
}

TEST_F(Hdf5, RefusesWhatIsNotAsExpected) {
  write_example(path_);
  const Hdf5Reader reader(path_);
  const auto refusal = [&](const std::string& name, const Shape& shape) {
    return refusal_of([&] { return reader.read<float>(name, shape); });
  };
  EXPECT_THAT(refusal("x/y", {3}), HasSubstr("data.h5: `x/y` is missing"));
  EXPECT_THAT(refusal("a", {3}), HasSubstr("`a` is not a dataset"));
  EXPECT_THAT(refusal("a/b/floats", {30, 100}), HasSubstr("shape [100, 30], not [30, 100]"));
  EXPECT_THAT(refusal("a/doubles", {3}), HasSubstr("does not hold 32-bit floating-point"));
  EXPECT_THAT(refusal("bytes", {2, 2}), HasSubstr("does not hold 32-bit floating-point"));
  EXPECT_THAT(refusal_of([&] { return reader.text_attribute("block"); }), HasSubstr("one string"));
  EXPECT_THAT(refusal_of([&] { return reader.integer_attribute("job"); }),
              HasSubstr("one integer"));
}

TEST_F(Hdf5, NamesEachKindOfDamageAndPrintsNothing) {
  const auto refusal = [&] {
    return refusal_of([&] { return Hdf5Reader(path_).read<float>("a/b/floats", {100, 30}); });
  };
  testing::internal::CaptureStderr();
  EXPECT_THAT(refusal(), HasSubstr("cannot open"));
  write_example(path_);
  const std::string whole = read_file(path_);
  const auto flipped = [&](std::size_t at) {
    std::string bytes = whole;
    bytes[at] ^= 1;
    return bytes;
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is not an HDF5 file"},
      {"some text", "is not an HDF5 file"},
      {whole.substr(0, whole.size() - 1), "is truncated"},
      {flipped(20), "its HDF5 header is damaged"},
      {flipped(whole.size() - 5000), "`a/b/floats` is damaged"},
  };
  for (const auto& [content, cause] : cases) {
    write_file(path_, content);
    // On a new thread, for which the library has to be silenced anew.
    std::string message;
    std::thread([&] { message = refusal(); }).join();
    EXPECT_THAT(message, HasSubstr(cause));
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

// Exits with 0 if the disk can fill up at any point of the file, and the library still works.
[[noreturn]] void write_until_it_fits(const Path& path, const FileRecord& expected) {
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit limit{};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  for (Index room = 0;; room += 101) {
    limit.rlim_cur = room;
    ::setrlimit(RLIMIT_FSIZE, &limit);
    try {
      std::exit(write_example(path).checksum == expected.checksum ? 0 : 1);
    } catch (const RunError& error) {
      const bool is_clear = std::string_view(error.what()).find("free some") != std::string::npos;
      if (!is_clear || std::filesystem::exists(path) || room >= expected.bytes) std::exit(2);
    }
  }
}

TEST_F(Hdf5, AFullDiskIsARunErrorAndNoCrashAtExit) {
  const FileRecord expected = write_example(folder_.path() / "whole.h5");
  EXPECT_EXIT(write_until_it_fits(path_, expected), testing::ExitedWithCode(0), "^$");
}

// It needs 4.4 GB of both memory and disk: run it with --gtest_also_run_disabled_tests.
TEST_F(Hdf5, DISABLED_TakesADatasetOverFourGibibytes) {
  constexpr Index kSide = 33'000;
  {
    std::vector<float> values(kSide * kSide);
    for (Index i = 0; i < kSide; ++i) values[i * kSide + i] = static_cast<float>(i);
    Hdf5Writer writer(path_);
    writer.write<float>("x", {kSide, kSide}, values);
    EXPECT_GT(writer.commit().bytes, Index{1} << 32);
  }
  const std::vector<float> values = Hdf5Reader(path_).read<float>("x", {kSide, kSide});
  for (Index i = 0; i < kSide; ++i) ASSERT_EQ(values[i * kSide + i], static_cast<float>(i));
}

}  // namespace
}  // namespace shardpress
