#include "data/samples/text_reader.h"

#include "support/helpers.h"
#include "support/random.h"

namespace shardpress {
namespace {

TEST(TextReader, JoinsALineEndAndACharacterThatStraddleBlocks) {
  constexpr std::size_t kBlock = 1 << 20;
  const std::string first(kBlock - 1, 'a');
  const std::string second = std::string(kBlock - 2, 'b') + "é";
  const TemporaryFolder folder;
  const InputFile file(folder.add("text", first + "\r\n" + second));
  TextReader reader(file);
  EXPECT_TRUE(reader.next_line() == first + "\n");
  EXPECT_TRUE(reader.next_line() == second);
  EXPECT_EQ(reader.line(), 2);
  EXPECT_FALSE(reader.next_line());
}

TEST(TextReader, EndsAPassageWithALineOrElseWithACharacter) {
  const TemporaryFolder folder;
  const InputFile file(folder.add("text", "a\nbcd\n日本語の\n"));
  TextReader reader(file);
  EXPECT_EQ(reader.next_passage(4), "a\nbcd\n");
  EXPECT_EQ(reader.next_passage(4), "日本語");
  EXPECT_FALSE(reader.is_at_end());
  EXPECT_EQ(reader.next_passage(4), "の\n");
  EXPECT_EQ(reader.line(), 3);
  EXPECT_TRUE(reader.is_at_end());
  EXPECT_FALSE(reader.next_passage(4));
}

TEST(TextReader, AnyTextComesBackWithItsLineEndsAsLineFeeds) {
  const TemporaryFolder folder;
  for_seeds(100, [&](Random& random) {
    std::string stored = random.pick({"", "\xEF\xBB\xBF"});
    std::string expected;
    for (Index lines = random.below(6); lines > 0; --lines) {
      const std::string line = "a" + random.text(8, {"b", " ", "é", "日", "😀"});
      stored += line + random.pick({"\n", "\r", "\r\n"});
      expected += line + "\n";
    }
    const InputFile file(folder.add("text", stored));
    std::string text;
    for (TextReader reader(file); const auto passage = reader.next_passage(1 + random.below(9));) {
      text += *passage;
    }
    EXPECT_EQ(text, expected);
  });
}

TEST(TextReader, ALineHasALimit) {
  const TemporaryFolder folder;
  const Path path = folder.add("rows", "a\n");
  std::filesystem::resize_file(path, 2 + 100'000'001);
  const InputFile file(path);
  TextReader reader(file);
  EXPECT_EQ(reader.next_line(), "a\n");
  EXPECT_THAT(refusal_of([&] { return reader.next_line(); }),
              testing::HasSubstr("rows: line 2 exceeds the limit of 100000000 bytes"));
}

}  // namespace
}  // namespace shardpress
